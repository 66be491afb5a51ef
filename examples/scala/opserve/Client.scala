package opserve

import java.io.IOException
import java.net.URI
import java.net.http.HttpRequest.BodyPublishers
import java.net.http.HttpResponse.BodyHandlers
import java.net.http.{HttpClient, HttpRequest, HttpResponse}
import java.nio.ByteBuffer
import java.nio.charset.StandardCharsets.UTF_8
import java.util.UUID

import scala.annotation.tailrec
import scala.concurrent.duration._
import scala.util.Try

/** The server's refusal of a request. */
final case class ServerError(status: Int, code: String, message: String)
    extends IOException(s"$status $code: $message")

/** Calls the server's routes, from any number of threads. Its handles share one worker.
  *
  * A body is made of maps, sequences, options, scalars, tensors and parts of replies.
  */
final class Client(url: String, token: Option[String] = None, timeout: FiniteDuration = 2.minutes) {
  import Client._

  private[this] val name = UUID.randomUUID().toString

  def post(path: String, body: (String, Any)*): Json = request("POST", path, Some(body.toMap))
  def delete(path: String): Unit = request("DELETE", path)

  /** A call that the server had no room for is sent again, until `timeout` has passed. */
  def request(method: String, path: String, body: Option[Any] = None): Json = {
    val deadline = timeout.fromNow
    @tailrec def attempt(): Json = {
      val reply = send(method, path, body, timeout)
      val pause = reply.headers.firstValueAsLong("Retry-After").orElse(1).seconds
      refusal(reply) match {
        case None => read(reply)
        case Some(error) if !mayPass(error) || pause > deadline.timeLeft => throw error
        case _ =>
          Thread.sleep(pause.toMillis)
          attempt()
      }
    }
    attempt()
  }

  private[opserve] def once(method: String, path: String, body: Option[Any], limit: Duration) = {
    val reply = send(method, path, body, limit)
    refusal(reply).fold(read(reply))(error => throw error)
  }

  private def send(method: String, path: String, body: Option[Any], limit: Duration): Reply = {
    val builder = HttpRequest
      .newBuilder(URI.create(url.stripSuffix("/") + path))
      .timeout(java.time.Duration.ofNanos(limit.toNanos))
      .header("Accept", "application/octet-stream")
      .header("Opserve-Client", name)
    token.foreach(secret => builder.header("Authorization", s"Bearer $secret"))
    val content = body.map(Json.write).fold(BodyPublishers.noBody()) { case (text, blocks) =>
      val head = text.getBytes(UTF_8)
      val whole = ByteBuffer.allocate(head.length + blocks.map(_.remaining).sum).put(head)
      blocks.foreach(whole.put)
      builder.header(HeadLength, head.length.toString)
      BodyPublishers.ofByteArray(whole.array)
    }
    http.send(builder.method(method, content).build(), BodyHandlers.ofByteArray())
  }
}

object Client {
  private type Reply = HttpResponse[Array[Byte]]

  private val HeadLength = "Inference-Header-Content-Length"

  // Unlike HttpURLConnection, it reuses any number of connections and never repeats a POST.
  // Its steps are short, and handing them to a pool of threads costs more than they do.
  private val http = HttpClient
    .newBuilder()
    .version(HttpClient.Version.HTTP_1_1)
    .executor(new java.util.concurrent.Executor { def execute(step: Runnable): Unit = step.run() })
    .build()

  private def read(reply: Reply): Json = {
    val body = reply.body
    val length = reply.headers.firstValueAsLong(HeadLength).orElse(body.length.toLong).toInt
    val text = if (body.isEmpty) "null" else new String(body, 0, length, UTF_8)
    Json.read(text, ByteBuffer.wrap(body, length, body.length - length))
  }

  private def refusal(reply: Reply): Option[ServerError] =
    Some(reply.statusCode).filter(_ >= 300).map { status =>
      Try(read(reply))
        .map(json => ServerError(status, json("code").string, json("error").string))
        .getOrElse(ServerError(status, "unknown", new String(reply.body, UTF_8))) // a proxy's
    }

  /** A worker that waits for this very thread will not become free while the thread waits. */
  private def mayPass(error: ServerError): Boolean =
    Set(429, 503)(error.status) && !(error.code == "worker_waiting" && Registration.inTask)
}

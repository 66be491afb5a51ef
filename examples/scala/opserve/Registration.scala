package opserve

import java.io.IOException

import scala.annotation.tailrec
import scala.concurrent.duration._
import scala.concurrent.{Await, Promise}
import scala.util.control.NonFatal

import opserve.Performer.Result

/** One registration's threads, each of which polls for a task and performs it.
  *
  * There is one more than there are tasks, so the lease is renewed however long they take.
  */
private final class Registration(
    client: Client,
    secret: String,
    lease: FiniteDuration,
    performer: Performer
) {
  import Registration._

  private[this] val path = s"/v1/hosts/$secret"
  private[this] val reason = Promise[String]()
  private[this] var threads, performing = 0

  synchronized(addThread())

  /** Waits for its end and its last task, destroys its instances, and gives the server's code. */
  def finish(): String = {
    val code = Await.result(reason.future, Duration.Inf)
    synchronized(while (performing > 0) wait())
    performer.close()
    code
  }

  def withdraw(): Unit = if (reason.trySuccess(Withdrawn)) {
    try client.once("DELETE", path, None, lease.min(5.seconds))
    catch { case _: IOException => () } // its lease will end
  }

  private def addThread(): Unit = {
    threads += 1
    new Poller(() => serve(None)).start()
  }

  @tailrec private def serve(result: Option[Result]): Unit =
    if (!reason.isCompleted) poll(result) match {
      case Left(again)       => serve(again)
      case Right(Some(task)) => serve(perform(task))
      case Right(None)       => if (!retire()) serve(None)
    }

  /** The next task if there is one, or after a failure what to send instead. */
  private def poll(result: Option[Result]): Either[Option[Result], Option[Json]] =
    try {
      val reply = client.once("POST", s"$path/poll", Some(Map("result" -> result)), lease)
      Right(reply("task").option)
    } catch {
      case ServerError(410, code, _) =>
        reason.trySuccess(code)
        Left(None)
      case ServerError(400 | 413, _, message) if result.exists(!_.contains("error")) =>
        val error = s"the server refused its result: $message"
        Left(result.map(refused => Map("task" -> refused("task"), "error" -> error)))
      case NonFatal(failure) =>
        Host.log.fine(s"a poll failed: $failure")
        Thread.sleep(Host.Pause.toMillis)
        Left(result)
    }

  private def perform(task: Json): Option[Result] =
    if (!begin()) None
    else
      try Some(performer.perform(task))
      finally {
        Thread.interrupted() // an operator's leftover would end this thread in its next poll
        synchronized {
          performing -= 1
          notifyAll()
        }
      }

  private def begin(): Boolean = synchronized {
    val open = !reason.isCompleted
    if (open) performing += 1
    if (performing == threads && threads < MostThreads) addThread()
    open
  }

  private def retire(): Boolean = synchronized {
    val spare = threads - performing > IdleThreads
    if (spare) threads -= 1
    spare
  }
}

private object Registration {

  /** The code of a host that was deleted, unloaded or replaced, and so must not come back. */
  val Withdrawn = "handle_destroyed"

  private val IdleThreads = 2
  private val MostThreads = 64

  def inTask: Boolean = Thread.currentThread.isInstanceOf[Poller]

  private final class Poller(body: () => Unit) extends Thread("opserve-poller") {
    setDaemon(true)
    override def run(): Unit = body()
  }
}

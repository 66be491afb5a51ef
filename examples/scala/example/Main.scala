package example

import java.io.IOException
import java.util.concurrent.Executors

import scala.concurrent.duration.Duration
import scala.concurrent.{Await, ExecutionContext, Future}
import scala.util.Random

import opserve._

object Main {
  private val Steps = 100
  private val StepsPerMean = 10
  private val Count = "([1-9][0-9]{0,2})".r

  def main(args: Array[String]): Unit =
    try args match {
      case Array("lend", url)                  => lending(url)(_.await())
      case Array("train", url)                 => lending(url)(_ => train(url, 1))
      case Array("train", url, Count(threads)) => lending(url)(_ => train(url, threads.toInt))
      case _                                   => fail("usage: lend URL | train URL [THREADS]")
    } catch {
      case failure @ (_: IOException | _: IllegalArgumentException) =>
        fail(s"${args.mkString(" ")}: $failure")
    }

  private def lending(url: String)(body: Host => Unit): Unit = {
    val host = new Host(connect(url), "scala", Map("scala_softmax" -> (new SoftmaxProp(_))))
    sys.addShutdownHook(host.close())
    println("lending Custom:scala_softmax")
    body(host)
  }

  /** Each thread has a client of its own, so that the executors spread over the workers. */
  private def train(url: String, threads: Int): Unit = {
    implicit val pool = ExecutionContext.fromExecutorService(Executors.newCachedThreadPool())
    val runs = Future.traverse(Seq.range(0, threads)) { thread =>
      Future {
        val losses = new Training(connect(url), new Random(thread)).run(Steps)
        val means = losses.grouped(StepsPerMean).map(some => f"${some.sum / some.size}%.3f")
        println(s"thread $thread: loss ${means.mkString(" ")}")
      }
    }
    try Await.result(runs, Duration.Inf)
    finally pool.shutdown()
  }

  private def connect(url: String) = new Client(url, sys.env.get("OPSERVE_TOKEN"))

  private def fail(message: String): Unit = {
    System.err.println(message)
    sys.exit(1)
  }
}

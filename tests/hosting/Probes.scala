import java.util.concurrent.{CyclicBarrier, TimeUnit}

import scala.concurrent.duration._

import opserve._

/** Operators for test_scala.py, lent until the standard input ends. */
object Probes {
  private def simple(body: (Call, Tensor) => Tensor) = new CustomOpProp {
    def create(shapes: Seq[Option[Shape]], dtypes: Seq[DType]) = new CustomOp {
      def forward(call: Call, inputs: Seq[Tensor]) = Seq(body(call, inputs(0)))
    }
  }

  /** Adds the number of its forwards. Its state counts training forwards, and backwards by tens. */
  private final class Counter(attrs: Attrs) extends CustomOpProp {
    override def auxiliaryStates = Seq("calls")
    override def backwardNeeds = Needs(outGrads = Seq(0))

    def create(shapes: Seq[Option[Shape]], dtypes: Seq[DType]) = new CustomOp {
      private var forwards = 0

      def forward(call: Call, inputs: Seq[Tensor]) = {
        forwards += 1
        if (call.isTrain) call.aux(0) = plus(call.aux(0), 1)
        Seq(plus(inputs(0), forwards))
      }

      override def backward(call: Call, dy: Int => Tensor, x: Int => Tensor, y: Int => Tensor) = {
        call.aux(0) = plus(call.aux(0), 10)
        Seq(Some(if (attrs.contains("overreach")) y(0) else dy(0)))
      }

      override def destroy() = println(s"destroyed ${attrs("tag")}")
    }
  }

  private def plus(x: Tensor, term: Int) = x.withValues(x.toArray.map(_ + term))

  def main(args: Array[String]): Unit = {
    val Array(url, lease) = args
    val (client, pair) = (new Client(url, sys.env.get("OPSERVE_TOKEN")), new CyclicBarrier(2))
    val operators = Map[String, Attrs => CustomOpProp](
      "counter" -> (new Counter(_)),
      "same" -> (_ => simple((_, x) => x)),
      "throw" -> (attrs => simple((_, _) => throw new StackOverflowError(attrs("text")))),
      "short" -> (_ => simple((_, x) => new Tensor(x.dtype, x.shape, x.bytes.limit(1)))),
      "noise" -> (_ => simple((call, x) => x.withValues(Array(call.random.nextDouble())))),
      "meet" -> (_ => simple { (_, x) => pair.await(50, TimeUnit.SECONDS); x }),
      "sleep" -> (attrs => simple { (_, x) => Thread.sleep(attrs("millis").toLong); x }),
      "call_back" -> (_ => simple { (_, x) =>
        client.post("/v1/ops/relu/forward", "inputs" -> Seq(x))("outputs").items(0).tensor
      })
    )
    val host = new Host(client, "probes", operators, lease.toInt.seconds)
    println("lending")
    System.in.read()
    host.close()
    host.close()
  }
}

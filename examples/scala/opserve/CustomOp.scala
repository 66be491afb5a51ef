package opserve

import scala.util.Random

/** An operator with its attributes. Its answers are cached, so they must depend on nothing else.
  *
  * Whatever a prop or an operator throws reaches the caller as 422, with its message.
  */
trait CustomOpProp {
  def arguments: Seq[String] = Seq("data")
  def outputs: Seq[String] = Seq("output")
  def auxiliaryStates: Seq[String] = Nil

  /** Every shape, from those of the arguments. Leave it undefined where too few are known.
    *
    * By default, all are that of the first argument.
    */
  def inferShape: PartialFunction[Seq[Option[Shape]], Inferred[Shape]] = likeFirst

  /** The same, for dtypes. */
  def inferType: PartialFunction[Seq[Option[DType]], Inferred[DType]] = likeFirst

  /** What backward reads. The server neither keeps nor sends the rest. */
  def backwardNeeds: Needs = Needs(outputs.indices, arguments.indices, outputs.indices)

  /** A new instance, for these arguments. A shape is `None` if it may vary from call to call. */
  def create(shapes: Seq[Option[Shape]], dtypes: Seq[DType]): CustomOp

  private def likeFirst[A]: PartialFunction[Seq[Option[A]], Inferred[A]] = {
    case Some(first) +: _ =>
      Inferred(arguments.map(_ => first), outputs.map(_ => first), auxiliaryStates.map(_ => first))
  }
}

/** One instance. Its methods run one at a time, on any thread, and see each other's writes. */
trait CustomOp {
  def forward(call: Call, inputs: Seq[Tensor]): Seq[Tensor]

  /** A gradient or `None` for each argument. Only what `backwardNeeds` names can be read. */
  def backward(
      call: Call,
      outGrads: Int => Tensor,
      inputs: Int => Tensor,
      outputs: Int => Tensor
  ): Seq[Option[Tensor]] = throw new UnsupportedOperationException("it has no backward")

  /** Runs exactly once: when the instance is freed, or its worker or its host ends. */
  def destroy(): Unit = ()
}

final case class Inferred[+A](arguments: Seq[A], outputs: Seq[A], auxiliaryStates: Seq[A] = Nil)

/** Positions. An operator that needs no `outGrads` is a loss. */
final case class Needs(outGrads: Seq[Int] = Nil, inputs: Seq[Int] = Nil, outputs: Seq[Int] = Nil)

/** One forward or backward. To change an auxiliary state, assign to it: `call.aux(0) = tensor`. */
final class Call private[opserve] (
    val isTrain: Boolean,
    val aux: Array[Tensor],
    seed: Option[Long],
    draw: Long
) {
  private[opserve] var drewRandom = false

  /** It follows the caller's seed, if there is one. */
  lazy val random: Random = {
    drewRandom = true
    // Neighbouring seeds give `Random` almost the same first number, so they are scrambled.
    def scrambled(value: Long) = new java.util.SplittableRandom(value).nextLong()
    seed.fold(new Random)(value => new Random(scrambled(scrambled(value) + draw)))
  }
}

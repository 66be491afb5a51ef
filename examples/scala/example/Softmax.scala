package example

import opserve._

/** Softmax, whose gradient is that of the cross-entropy against class indices. */
final class SoftmaxProp(attrs: Attrs) extends CustomOpProp {
  require(attrs.keySet.subsetOf(Set("grad_scale")), "its only attribute is grad_scale")
  private val scale = attrs.get("grad_scale").fold(1.0)(_.toDouble)

  override def arguments = Seq("data", "label")

  override def inferShape = { case Seq(Some(data), _) =>
    require(data.size == 2, s"data must be (rows, classes), got (${data.mkString(", ")})")
    Inferred(arguments = Seq(data, data.take(1)), outputs = Seq(data))
  }

  override def inferType = { case Seq(Some(data), label) =>
    Inferred(arguments = Seq(data, label.getOrElse(data)), outputs = Seq(data))
  }

  override def backwardNeeds = Needs(inputs = Seq(1), outputs = Seq(0))

  def create(shapes: Seq[Option[Shape]], dtypes: Seq[DType]) = new Softmax(scale)
}

final class Softmax(scale: Double) extends CustomOp {
  def forward(call: Call, inputs: Seq[Tensor]) = {
    val data = inputs(0)
    val chances = data.toArray.grouped(data.shape(1)).flatMap { row =>
      val top = row.max
      val weights = row.map(score => math.exp(score - top))
      val total = weights.sum
      weights.map(_ / total)
    }
    Seq(data.withValues(chances.toArray))
  }

  override def backward(
      call: Call,
      outGrads: Int => Tensor,
      inputs: Int => Tensor,
      outputs: Int => Tensor
  ) = {
    val chances = outputs(0)
    val (grad, classes) = (chances.toArray, chances.shape(1))
    for ((label, row) <- inputs(1).toArray.zipWithIndex) {
      require(label >= 0 && label < classes, s"label $label is not one of $classes classes")
      grad(row * classes + label.toInt) -= 1
    }
    Seq(Some(chances.withValues(grad.map(_ * scale))), None)
  }
}

package opserve

import java.nio.{ByteBuffer, ByteOrder}

/** A dense tensor, which never changes. `dtype` is NumPy's name for it, such as `float32`. */
final class Tensor(val dtype: DType, val shape: Shape, content: ByteBuffer) {
  private[this] val raw = content.slice()

  /** Its elements in C order, little-endian. This works for every dtype. */
  def bytes: ByteBuffer = raw.asReadOnlyBuffer().order(ByteOrder.LITTLE_ENDIAN)

  /** A copy of its elements in C order. */
  def toArray: Array[Double] = {
    val (source, read) = (bytes, Tensor.codec(dtype).read)
    Array.fill(shape.product)(read(source))
  }

  /** A tensor of this dtype and shape, with other elements. */
  def withValues(values: Array[Double]): Tensor = Tensor(shape, values, dtype)

  override def toString: String = s"Tensor($dtype, ${shape.mkString("(", ", ", ")")})"
}

object Tensor {
  def apply(shape: Shape, values: Array[Double], dtype: DType = "float32"): Tensor = {
    require(
      values.length == shape.product,
      s"shape (${shape.mkString(", ")}) takes ${shape.product} values, got ${values.length}"
    )
    val Codec(width, _, write) = codec(dtype)
    val target = ByteBuffer.allocate(width * values.length).order(ByteOrder.LITTLE_ENDIAN)
    values.foreach(write(target, _))
    new Tensor(dtype, shape, target.flip())
  }

  private final case class Codec(
      width: Int,
      read: ByteBuffer => Double,
      write: (ByteBuffer, Double) => ByteBuffer
  )

  private def codec(dtype: DType): Codec = dtype match {
    case "float32" => Codec(4, _.getFloat().toDouble, (to, value) => to.putFloat(value.toFloat))
    case "float64" => Codec(8, _.getDouble(), _.putDouble(_))
    case "int32"   => Codec(4, _.getInt().toDouble, (to, value) => to.putInt(value.toInt))
    case "int64"   => Codec(8, _.getLong().toDouble, (to, value) => to.putLong(value.toLong))
    case _ =>
      throw new IllegalArgumentException(s"$dtype is not converted; use the tensor's `bytes`")
  }
}

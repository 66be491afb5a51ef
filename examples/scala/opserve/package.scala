package object opserve {
  type Shape = Seq[Int]
  type DType = String

  /** An operator's attributes: strings as they are, and other values as JSON. */
  type Attrs = Map[String, String]
}

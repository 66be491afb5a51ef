package opserve

import java.nio.ByteBuffer

import scala.collection.mutable

/** A part of a reply. Asking for what it is not throws. */
final class Json private[opserve] (private val value: Any) {
  def apply(key: String): Json = new Json(members(key))
  def fields: Map[String, Json] = members.map { case (key, each) => key -> new Json(each) }.toMap
  def items: Vector[Json] = as("a list") { case all: Vector[_] => all.map(new Json(_)) }
  def option: Option[Json] = if (value == null) None else Some(this)
  def boolean: Boolean = as("a boolean") { case flag: Boolean => flag }
  def long: Long = as("an integer") { case number: BigDecimal => number.toLongExact }
  def int: Int = Math.toIntExact(long)
  def string: String = as("a string") { case text: String => text }
  def tensor: Tensor = as("a dense tensor") { case tensor: Tensor => tensor }

  /** A string as it is, and anything else as JSON. */
  override def toString: String = value match {
    case text: String => text
    case _            => Json.write(value)._1
  }

  private def members: Json.Members =
    as("an object") { case all: Json.Members @unchecked => all }

  private def as[A](kind: String)(convert: PartialFunction[Any, A]): A =
    convert.lift(value).getOrElse(sys.error(s"expected $kind, got ${toString.take(80)}"))
}

/** The binary body: a JSON document, and then the bytes of its tensors in order of appearance. */
private[opserve] object Json {
  private type Members = collection.Map[String, Any]

  /** Maps, sequences, options, tensors, parts of replies and scalars can be written. */
  def write(document: Any): (String, Seq[ByteBuffer]) = {
    val (text, blocks) = (new StringBuilder, mutable.Buffer.empty[ByteBuffer])

    def between[A](open: Char, close: Char, all: Iterable[A])(putOne: A => Unit): Unit = {
      text += open
      for ((each, index) <- all.iterator.zipWithIndex) {
        if (index > 0) text += ','
        putOne(each)
      }
      text += close
    }

    def put(value: Any): Unit = value match {
      case null | None    => text ++= "null"
      case Some(each)     => put(each)
      case json: Json     => put(json.value)
      case string: String => text += '"' ++= string.flatMap(escaped) += '"'
      case _: Boolean | _: Number => text ++= value.toString
      case all: collection.Map[_, _] =>
        between('{', '}', all) { case (key, each) => put(key.toString); text += ':'; put(each) }
      case all: Iterable[_] => between('[', ']', all)(put)
      case tensor: Tensor =>
        blocks += tensor.bytes
        val size = Map("binary_data_size" -> blocks.last.remaining)
        put(Map("dtype" -> tensor.dtype, "shape" -> tensor.shape, "parameters" -> size))
      case _ => throw new IllegalArgumentException(s"cannot send a ${value.getClass.getName}")
    }

    put(document)
    (text.toString, blocks)
  }

  def read(text: String, blocks: ByteBuffer): Json = {
    def withTensors(value: Any): Any = value match {
      case all: Vector[_] => all.map(withTensors)
      case all: Members @unchecked if all.contains("dtype") && all.contains("parameters") =>
        val json = new Json(all)
        val (start, size) = (blocks.position(), json("parameters")("binary_data_size").int)
        val content = blocks.slice().limit(size)
        blocks.position(start + size)
        new Tensor(json("dtype").string, json("shape").items.map(_.int), content)
      case all: Members @unchecked =>
        // Attributes are the caller's own JSON, whatever they look like.
        all.map { case (key, each) => key -> (if (key == "attrs") each else withTensors(each)) }
      case _ => value
    }
    new Json(withTensors(new Parser(text).value()))
  }

  private def escaped(char: Char): String =
    if (char < ' ' || char == '"' || char == '\\') "\\u" + "%04x".format(char.toInt)
    else char.toString

  /** Objects keep their order, because that is the order of the tensors' bytes. */
  private final class Parser(text: String) {
    private[this] var at = 0

    def value(): Any = peek() match {
      case '{' => mutable.LinkedHashMap(between('{', '}')(member()): _*)
      case '[' => between('[', ']')(value())
      case '"' => string()
      case _ =>
        val start = at
        while (at < text.length && ",]} \t\r\n".indexOf(text(at).toInt) < 0) at += 1
        text.substring(start, at) match {
          case "null"                                    => null
          case word @ ("true" | "false")                 => word.toBoolean
          case word @ ("NaN" | "Infinity" | "-Infinity") => word.toDouble
          case number                                    => BigDecimal.exact(number)
        }
    }

    private def member(): (String, Any) = {
      val key = string()
      expect(':')
      key -> value()
    }

    private def between[A](open: Char, close: Char)(one: => A): Vector[A] = {
      val all = Vector.newBuilder[A]
      expect(open)
      if (peek() != close) all += one
      while (peek() != close) {
        expect(',')
        all += one
      }
      expect(close)
      all.result()
    }

    private def string(): String = {
      expect('"')
      Iterator.continually(next()).takeWhile(_ != '"').map(unescaped).mkString
    }

    private def unescaped(char: Char): Char =
      if (char != '\\') char
      else
        next() match {
          case 'u'    => Integer.parseInt(Seq.fill(4)(next()).mkString, 16).toChar
          case letter => "\"\\/\b\f\n\r\t".charAt("\"\\/bfnrt".indexOf(letter.toInt))
        }

    private def expect(char: Char): Unit =
      if (peek() == char) at += 1 else sys.error(s"expected $char at offset $at of the JSON")

    private def peek(): Char = {
      while (text(at).isWhitespace) at += 1
      text(at)
    }

    private def next(): Char = {
      at += 1
      text(at - 1)
    }
  }
}

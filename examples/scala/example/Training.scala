package example

import scala.util.Random

import opserve._

/** Teaches a two-layer network the arms of a spiral, in an executor of its own. */
final class Training(client: Client, random: Random) {
  import Training._

  /** The loss of each step. */
  def run(steps: Int): Seq[Double] = {
    val executor = client.post(
      "/v1/executors/simple-bind",
      "symbol" -> Network,
      "shapes" -> Map("data" -> Seq(Batch, 2)),
      "grad_req" -> Weights.map(_ -> "write").toMap
    )
    val path = s"/v1/executors/${executor("handle")}"
    try {
      val params = Weights.map(name => name -> noiseLike(executor("args")(name)))
      client.request("PUT", s"$path/params", Some(Map("params" -> params.toMap)))
      Vector.fill(steps)(step(executor, path))
    } finally client.delete(path)
  }

  private def step(executor: Json, path: String): Double = {
    val labels = Array.fill(Batch)(random.nextInt(Classes))
    val inputs = Map(
      "data" -> Tensor(Seq(Batch, 2), labels.flatMap(point)),
      "label" -> Tensor(Seq(Batch), labels.map(_.toDouble))
    )
    val reply = client.post(s"$path/forward", "inputs" -> inputs, "is_train" -> true)
    client.post(s"$path/backward", "fetch" -> false)
    for (name <- Weights) {
      val (weight, grad) = (executor("args")(name), executor("grads")(name))
      client.post(
        "/v1/ops/sgd_update/forward",
        "inputs" -> Seq(weight, grad),
        "attrs" -> Map("lr" -> 0.5),
        "out" -> Seq(weight)
      )
    }
    val chances = reply("outputs").items(0).tensor.toArray
    labels.indices.map(row => -math.log(chances(row * Classes + labels(row)))).sum / Batch
  }

  private def point(arm: Int): Array[Double] = {
    val radius = 0.5 + 1.5 * random.nextDouble()
    val angle = 2 * math.Pi * arm / Classes + 1.5 * radius + 0.1 * random.nextGaussian()
    Array(radius * math.cos(angle), radius * math.sin(angle))
  }

  private def noiseLike(array: Json): Tensor = {
    val shape = array("shape").items.map(_.int)
    Tensor(shape, Array.fill(shape.product)(0.5 * random.nextGaussian()))
  }
}

object Training {
  private val Batch = 64
  private val Classes = 3
  private val Weights = Seq("w1", "b1", "w2", "b2")

  /** MXNet's symbol JSON, in which a node names its inputs by their positions. */
  private val Network = {
    val variables = Seq("data", "label") ++ Weights
    val names = variables ++ Seq("hidden", "active", "scores", "softmax")

    def entry(name: String) = Seq(names.indexOf(name), 0, 0)
    def node(name: String, op: String, inputs: String*)(attrs: (String, Any)*) = Map(
      "name" -> name,
      "op" -> op,
      "inputs" -> inputs.map(entry),
      "attrs" -> attrs.toMap.mapValues(_.toString)
    )

    val nodes = variables.map(node(_, "null")()) ++ Seq(
      node("hidden", "FullyConnected", "data", "w1", "b1")("num_hidden" -> 32),
      node("active", "relu", "hidden")(),
      node("scores", "FullyConnected", "active", "w2", "b2")("num_hidden" -> Classes),
      node("softmax", "Custom", "scores", "label")(
        "op_type" -> "scala_softmax",
        "grad_scale" -> 1.0 / Batch
      )
    )
    Map("nodes" -> nodes, "arg_nodes" -> variables.indices, "heads" -> Seq(entry("softmax")))
  }
}

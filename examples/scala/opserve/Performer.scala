package opserve

import java.util.logging.Level

import scala.collection.concurrent.TrieMap
import scala.collection.mutable

/** Turns tasks into calls of operators, and holds the instances of one registration. */
private final class Performer(operators: Map[String, Attrs => CustomOpProp]) {
  import Performer._

  private[this] val instances = TrieMap.empty[String, Instance]

  def perform(task: Json): Result = {
    val result =
      try resultOf(task)
      catch {
        // Errors too, such as a stack overflow: a caller is waiting for this task.
        case failure: Throwable =>
          Host.log.log(Level.FINE, s"${task("op")} failed in ${task("kind")}", failure)
          Map("error" -> failure.toString)
      }
    result + ("task" -> task("id"))
  }

  def close(): Unit = for (name <- instances.keys) {
    try destroy(name)
    catch { case failure: Throwable => Host.log.log(Level.WARNING, "a destroy failed", failure) }
  }

  private def resultOf(task: Json): Result = {
    def prop = operators(task("op").string)(task("attrs").fields.mapValues(_.toString))
    def name = task("instance").string
    task("kind").string match {
      case "describe" => Map("form" -> describe(prop))
      case "infer"    => Map("specs" -> infer(prop, task))
      case "create"   => instances(name) = new Instance(prop, task); Map.empty
      case "forward"  => instances(name).forward(task)
      case "backward" => instances(name).backward(task)
      case "destroy"  => destroy(name); Map.empty
    }
  }

  private def destroy(name: String): Unit = instances.remove(name).foreach(_.destroy())
}

private object Performer {
  type Result = Map[String, Any]

  private def describe(prop: CustomOpProp): Result = {
    val (inputs, needs) = (prop.arguments ++ prop.auxiliaryStates, prop.backwardNeeds)
    Map(
      "inputs" -> inputs,
      "outputs" -> prop.outputs,
      "mutated" -> inputs.indices.drop(prop.arguments.size),
      "needs" -> Map(
        "out_grads" -> needs.outGrads,
        "inputs" -> needs.inputs,
        "outputs" -> needs.outputs
      )
    )
  }

  private def infer(prop: CustomOpProp, task: Json): Result = {
    val arguments = task("inputs").items.take(prop.arguments.size)
    val shapes = prop.inferShape.lift(arguments.map(shapeOf))
    val dtypes = prop.inferType.lift(arguments.map(_("dtype").option.map(_.string)))

    def specs(role: String, names: Seq[String])(pick: Inferred[Any] => Seq[Any]) = {
      for (found <- (shapes ++ dtypes).map(pick))
        require(found.size == names.size, s"it has ${names.size} $role, but inferred ${found.size}")
      for (index <- names.indices)
        yield Map("shape" -> shapes.map(pick(_)(index)), "dtype" -> dtypes.map(pick(_)(index)))
    }

    val aux = specs("auxiliary states", prop.auxiliaryStates)(_.auxiliaryStates)
    Map(
      "inputs" -> (specs("arguments", prop.arguments)(_.arguments) ++ aux),
      "outputs" -> specs("outputs", prop.outputs)(_.outputs)
    )
  }

  private def shapeOf(spec: Json): Option[Shape] =
    spec("shape").option.map(_.items).filter(_.forall(_.option.nonEmpty)).map(_.map(_.int))

  /** The server gives it one task at a time. The lock only carries its state between threads. */
  private final class Instance(prop: CustomOpProp, creation: Json) {
    private[this] val arity = prop.arguments.size
    // A backward is sent the auxiliary states as its forward left them, which misses what an
    // earlier backward wrote. So they stay here, for as long as a backward may come.
    private[this] val auxByTurn = mutable.Map.empty[Long, Vector[Tensor]]
    private[this] val op = {
      require(creation("init").fields.isEmpty, "it takes no `init`; use an auxiliary state")
      val specs = creation("inputs").items.take(arity)
      prop.create(specs.map(shapeOf), specs.map(_("dtype").string))
    }

    def forward(task: Json): Result = synchronized {
      val (inputs, aux) = task("inputs").items.map(_.tensor).splitAt(arity)
      run(task, aux)(call => "outputs" -> op.forward(call, inputs).toVector)
    }

    def backward(task: Json): Result = synchronized {
      def needed(role: String)(index: Int) = task(role).items(index).option match {
        case Some(sent) => sent.tensor
        case None       => sys.error(s"backward read $role($index); add it to backwardNeeds")
      }
      run(task, auxByTurn(task("turn").long)) { call =>
        val grads = op.backward(call, needed("out_grads"), needed("inputs"), needed("outputs"))
        require(grads.size == arity, s"it has $arity arguments, but gave ${grads.size} gradients")
        "grads" -> (grads.toVector ++ call.aux.map(_ => None))
      }
    }

    def destroy(): Unit = synchronized(op.destroy())

    private def run(task: Json, aux: Vector[Tensor])(step: Call => (String, Any)): Result = {
      val (seed, turn) = (task("seed").option.map(_.long), task("turn").long)
      val call = new Call(task("is_train").boolean, aux.toArray, seed, task("draw").long)
      val tensors = step(call)
      auxByTurn(turn) = call.aux.toVector
      auxByTurn --= auxByTurn.keySet.toSet -- task("keep").items.map(_.long)
      val changed = (aux, call.aux).zipped.map((before, after) => Some(after).filter(_ ne before))
      val mutated = Seq.fill(arity)(None) ++ changed
      Map(tensors, "mutated" -> mutated, "drew_random" -> call.drewRandom)
    }
  }
}

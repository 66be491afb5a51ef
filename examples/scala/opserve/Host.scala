package opserve

import java.io.IOException
import java.util.logging.Logger

import scala.concurrent.duration._

/** Lends operators to a server until it is closed, from threads of its own.
  *
  * `operators` has a function from attributes to a prop for each `op_type`, which the server lists
  * as `Custom:<op_type>` in the library `name`. A later host of that name replaces this one. They
  * are withdrawn if this process is silent for as long as `lease`.
  */
final class Host(
    client: Client,
    name: String,
    operators: Map[String, Attrs => CustomOpProp],
    lease: FiniteDuration = 30.seconds
) extends AutoCloseable {
  import Host._

  private[this] val named = operators.map { case (opType, prop) => s"Custom:$opType" -> prop }
  private[this] val lock = new Object
  private[this] var closed = false
  private[this] var registration = register()
  private[this] val keeper = new Thread("opserve-host") {
    override def run(): Unit = while (registration.finish() != Registration.Withdrawn && renew()) {}
  }
  keeper.setDaemon(true)
  keeper.start()

  /** Blocks until it is closed, unloaded or replaced, and its instances are destroyed. */
  def await(): Unit = keeper.join()

  /** Withdraws the operators, waits for the tasks under way, and destroys every instance. */
  def close(): Unit = {
    lock.synchronized {
      closed = true
      registration.withdraw()
      lock.notifyAll()
    }
    // An operator that closes its host cannot wait for itself.
    if (!Registration.inTask && Thread.currentThread != keeper) await()
  }

  private def register(): Registration = {
    val ops = named.keys.map(op => Map("name" -> op))
    val body = Map("name" -> name, "ops" -> ops, "lease" -> lease.toUnit(SECONDS))
    val reply = client.once("POST", "/v1/hosts", Some(body), RegistrationTimeout)
    new Registration(client, reply("host").string, lease, new Performer(named))
  }

  /** Registers again, after a restart of the server or a missed lease. False if it was closed. */
  private def renew(): Boolean = lock.synchronized {
    val ended = registration
    var complaint = ""
    while (!closed && (registration eq ended)) {
      try {
        registration = register()
        log.info(s"host $name has registered again")
      } catch {
        case failure: IOException =>
          if (complaint != failure.toString) log.warning(s"host $name cannot register: $failure")
          complaint = failure.toString
          lock.wait(Pause.toMillis)
      }
    }
    registration ne ended
  }
}

object Host {
  private[opserve] val log = Logger.getLogger("opserve")
  private[opserve] val Pause = 500.millis
  private val RegistrationTimeout = 1.minute
}

// Float32 operators with the faults that only native code can have, and a sound one at the end.

#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <opserve.hpp>

namespace {

using opserve::Backward, opserve::Forward;

// y = tanh(a) * b
void product(Forward& call) {
  const auto a = call.input(0).values<float>(), b = call.input(1).values<float>();
  const auto y = call.output(0).values<float>();
  for (int i = 0; i < y.size(); ++i) y[i] = std::tanh(a[i]) * b[i];
}

void product_backward(Backward& call, float error) {
  const auto a = call.input(0).values<float>(), b = call.input(1).values<float>();
  const auto dy = call.output_grad(0).values<float>();
  for (int i = 0; i < dy.size(); ++i) {
    const float t = std::tanh(a[i]);
    call.input_grad(0).values<float>()[i] = dy[i] * b[i] * (1 - t * t);
    call.input_grad(1).values<float>()[i] = dy[i] * t * error;
  }
}

void copy(Forward& call) {
  const auto x = call.input(0).values<float>();
  for (int i = 0; i < x.size(); ++i) call.output(0).values<float>().begin()[i] = x[i];
}

float* writable(const opserve::Tensor& tensor) {
  return const_cast<float*>(tensor.values<float>().begin());
}

template <int Change>
void resize(opserve::Inference<opserve::Shape>& call) {
  call.outputs[0] = opserve::with_rank(call.inputs[0], 2, "x");
  call.outputs[0][0] += Change;
}

struct Aborts {
  ~Aborts() {
    std::fputs("freed twice\n", stderr);
    std::abort();
  }
  void forward(Forward& call) { copy(call); }
};

struct ForwardOnly {
  void forward(Forward& call) { copy(call); }
};

OPSERVE_OP(second_input_off).arity(2, 1).forward(product).backward([](Backward& call) {
  product_backward(call, 1.02f);
});

OPSERVE_OP(attribute_off)
    .arity(2, 1)
    .attributes({"error"})
    .forward(product)
    .backward([](Backward& call) { product_backward(call, call.attrs.get("error", 1.0f)); });

OPSERVE_OP(forward_writes).forward([](Forward& call) {
  copy(call);
  writable(call.input(0))[5] = 7;
});

OPSERVE_OP(backward_writes).arity(2, 1).forward(product).backward([](Backward& call) {
  product_backward(call, 1);
  writable(call.output_grad(0))[0] = 0;
});

OPSERVE_OP(infers_too_little).infer_shape(resize<-1>).forward(copy);
OPSERVE_OP(infers_too_much).infer_shape(resize<1>).forward(copy);
OPSERVE_OP(hangs).forward([](Forward&) { pause(); });
OPSERVE_OP(backward_crashes).forward(copy).backward([](Backward&) { std::abort(); });
OPSERVE_OP(destructor_aborts).stateful<Aborts>();
OPSERVE_OP(gpu_only).forward(copy, opserve::Device::gpu);
OPSERVE_OP(forward_only).stateful<ForwardOnly>();

OPSERVE_OP(sound).arity(2, 1).forward(product).backward([](Backward& call) {
  product_backward(call, 1);
});

}  // namespace

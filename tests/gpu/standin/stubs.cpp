// Fills the slots through which PyTorch's composite operators reach its CUDA library.
// They are declared in ATen/native/RNN.h and ATen/native/transformers/attention.h.
#include <ATen/ATen.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/native/RNN.h>
#include <ATen/native/transformers/attention.h>
#include <torch/library.h>

namespace {

using at::Tensor;
using at::TensorList;

enum Mode { kRelu, kTanh, kLstm, kGru };  // As cudnnRNNMode_t.

struct Layers {
  TensorList parameters;
  int64_t count;
  double dropout;
  bool is_training, is_bidirectional;
};

// As `_cudnn_impl` in ATen/native/cudnn/RNN.cpp, with no flat buffer and no dropout state.
auto recur(Mode mode, const Tensor& input, const Tensor& batch_sizes, TensorList start,
           const Layers& layers, bool is_batch_first) {
  const Tensor &hidden = start[0], cell = mode == kLstm ? start[1] : Tensor();
  const int64_t size = start.back().size(2), projected = hidden.size(2) == size ? 0 : hidden.size(2);
  const int64_t per_layer = layers.parameters.size() / layers.count / (1 + layers.is_bidirectional);
  const auto sizes = batch_sizes.defined()
      ? at::IntArrayRef(batch_sizes.data_ptr<int64_t>(), batch_sizes.size(0))
      : at::IntArrayRef();
  return at::_cudnn_rnn(input, layers.parameters, per_layer, {}, hidden, cell, mode, size, projected,
                        layers.count, is_batch_first, layers.dropout, layers.is_training,
                        layers.is_bidirectional, sizes, {});
}

#define LAYERS TensorList parameters, bool, int64_t count, double dropout, bool train, bool both
#define AS_LAYERS Layers{parameters, count, dropout, train, both}

template <Mode mode>
void padded(Tensor& output, Tensor& last, const Tensor& input, const Tensor& start, LAYERS, bool first) {
  const auto results = recur(mode, input, {}, start, AS_LAYERS, first);
  output = std::get<0>(results), last = std::get<1>(results);
}

template <Mode mode>
void packed(Tensor& output, Tensor& last, const Tensor& input, const Tensor& sizes,
            const Tensor& start, LAYERS) {
  const auto results = recur(mode, input, sizes, start, AS_LAYERS, false);
  output = std::get<0>(results), last = std::get<1>(results);
}

void padded_lstm(Tensor& output, Tensor& last, Tensor& cell, const Tensor& input, TensorList start,
                 LAYERS, bool first) {
  const auto results = recur(kLstm, input, {}, start, AS_LAYERS, first);
  output = std::get<0>(results), last = std::get<1>(results), cell = std::get<2>(results);
}

void packed_lstm(Tensor& output, Tensor& last, Tensor& cell, const Tensor& input,
                 const Tensor& sizes, TensorList start, LAYERS) {
  const auto results = recur(kLstm, input, sizes, start, AS_LAYERS, false);
  output = std::get<0>(results), last = std::get<1>(results), cell = std::get<2>(results);
}

// As `_cudnn_rnn_backward` there, return at once if no cotangent is defined. Python cannot make a
// list of undefined tensors.
void recur_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto arguments = torch::jit::last(*stack, op.schema().arguments().size());
  for (const auto& cotangent : arguments.slice(7, 3)) {
    if (cotangent.isTensor() && cotangent.toTensor().defined()) {
      return op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::CUDA), stack);
    }
  }
  const std::vector<Tensor> of_weights(arguments[1].toTensorList().size());
  torch::jit::drop(*stack, arguments.size());
  torch::jit::push(*stack, Tensor(), Tensor(), Tensor(), of_weights);
}

}  // namespace

extern "C" void fill_stubs() {
  static auto* aten = new torch::Library(
      torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  aten->impl("_cudnn_rnn_backward", torch::CppFunction::makeFromBoxedFunction<&recur_backward>());

  using namespace at::native;
  rnn_relu_cudnn_stub.set_cuda_dispatch_ptr(padded<kRelu>);
  rnn_tanh_cudnn_stub.set_cuda_dispatch_ptr(padded<kTanh>);
  gru_cudnn_stub.set_cuda_dispatch_ptr(padded<kGru>);
  lstm_cudnn_stub.set_cuda_dispatch_ptr(padded_lstm);
  rnn_relu_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kRelu>);
  rnn_tanh_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kTanh>);
  gru_packed_cudnn_stub.set_cuda_dispatch_ptr(packed<kGru>);
  lstm_packed_cudnn_stub.set_cuda_dispatch_ptr(packed_lstm);
  _fused_sdp_choice_stub.set_cuda_dispatch_ptr(at::_fused_sdp_choice);
}

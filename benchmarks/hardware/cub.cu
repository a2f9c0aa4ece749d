// CUB's own device-wide calls, with one C signature, for cub.py.
//
// As in CUB, a call whose scratch is null only says how much it needs. Results and the count stay on
// the device. Each function returns a cudaError_t.

#include <cub/device/device_partition.cuh>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_run_length_encode.cuh>
#include <cub/device/device_scan.cuh>
#include <cub/device/device_segmented_reduce.cuh>
#include <cub/device/device_select.cuh>
#include <thrust/iterator/counting_iterator.h>

struct Call {
  void* scratch;
  size_t scratch_bytes;
  const void* inputs[2];
  void* out;
  int* keys_out;
  const int* numbers;  // 0, 1, 2 and so on, for a sort to carry along
  int* count;
  int length;
  float limit;
  int key_bits;
  int segments;
};

struct Below {
  float limit;
  __host__ __device__ bool operator()(float value) const { return value < limit; }
};

template <typename T>
static const T* input(const Call* call, int number) {
  return static_cast<const T*>(call->inputs[number]);
}

template <typename T>
static int inclusive_sum(Call* call) {
  return cub::DeviceScan::InclusiveSum(call->scratch, call->scratch_bytes, input<T>(call, 0),
                                       static_cast<T*>(call->out), call->length);
}

extern "C" {

int flagged_indices(Call* call) {
  return cub::DeviceSelect::Flagged(call->scratch, call->scratch_bytes,
                                    thrust::counting_iterator<int>(0), input<bool>(call, 0),
                                    static_cast<int*>(call->out), call->count, call->length);
}

int flagged_values(Call* call) {
  return cub::DeviceSelect::Flagged(call->scratch, call->scratch_bytes, input<float>(call, 1),
                                    input<bool>(call, 0), static_cast<float*>(call->out),
                                    call->count, call->length);
}

int indices_below(Call* call) {
  return cub::DeviceSelect::FlaggedIf(call->scratch, call->scratch_bytes,
                                      thrust::counting_iterator<int>(0), input<float>(call, 0),
                                      static_cast<int*>(call->out), call->count, call->length,
                                      Below{call->limit});
}

int values_below(Call* call) {
  return cub::DeviceSelect::If(call->scratch, call->scratch_bytes, input<float>(call, 0),
                               static_cast<float*>(call->out), call->count, call->length,
                               Below{call->limit});
}

// The selected indices come first, and the others follow in reverse order.
int partition_indices(Call* call) {
  return cub::DevicePartition::Flagged(call->scratch, call->scratch_bytes,
                                       thrust::counting_iterator<int>(0), input<bool>(call, 0),
                                       static_cast<int*>(call->out), call->count, call->length);
}

int sort_pairs(Call* call) {
  return cub::DeviceRadixSort::SortPairs(call->scratch, call->scratch_bytes,
                                         input<unsigned>(call, 0),
                                         reinterpret_cast<unsigned*>(call->keys_out), call->numbers,
                                         static_cast<int*>(call->out), call->length, 0,
                                         call->key_bits);
}

int run_lengths(Call* call) {
  return cub::DeviceRunLengthEncode::Encode(call->scratch, call->scratch_bytes, input<int>(call, 0),
                                            call->keys_out, static_cast<int*>(call->out),
                                            call->count, call->length);
}

int segmented_sum(Call* call) {
  const int* offsets = input<int>(call, 1);
  return cub::DeviceSegmentedReduce::Sum(call->scratch, call->scratch_bytes, input<float>(call, 0),
                                         static_cast<float*>(call->out), call->segments, offsets,
                                         offsets + 1);
}

int sum_int32(Call* call) { return inclusive_sum<int>(call); }

int sum_float32(Call* call) { return inclusive_sum<float>(call); }

int wait_for_device() { return cudaDeviceSynchronize(); }

const char* describe_error(int error) { return cudaGetErrorString(static_cast<cudaError_t>(error)); }

int cub_version() { return CUB_VERSION; }
}

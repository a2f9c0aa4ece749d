// Stands in for CUB and CUDA with serial loops, so that a C++ compiler can build the CUB peer and a
// CPU can run it. Like CUB's, each call first asks for scratch, and refuses too little.
#pragma once
#include <cstddef>

#define __host__
#define __device__
#define CUB_VERSION 300201

using cudaError_t = int;
inline int cudaDeviceSynchronize() { return 0; }
inline const char* cudaGetErrorString(int) { return "invalid argument"; }

namespace thrust {
template <typename T>
struct counting_iterator {
  explicit counting_iterator(T first) : first(first) {}
  T operator[](int k) const { return first + k; }
  T first;
};
}  // namespace thrust

namespace cub {
template <typename Work>
int with_scratch(void* scratch, size_t& bytes, int length, Work work) {
  if (!scratch) return bytes = 99, 0;
  if (bytes < 99 || length < 1) return 1;
  return work(), 0;
}

struct DeviceSelect {
  template <typename In, typename Flags, typename Out, typename Test>
  static int FlaggedIf(void* scratch, size_t& bytes, In in, Flags flags, Out out, int* count,
                       int length, Test test) {
    return with_scratch(scratch, bytes, length, [&] {
      *count = 0;
      for (int k = 0; k < length; ++k)
        if (test(flags[k])) out[(*count)++] = in[k];
    });
  }
  template <typename In, typename Flags, typename Out>
  static int Flagged(void* scratch, size_t& bytes, In in, Flags flags, Out out, int* count,
                     int length) {
    return FlaggedIf(scratch, bytes, in, flags, out, count, length, [](bool set) { return set; });
  }
  template <typename In, typename Out, typename Test>
  static int If(void* scratch, size_t& bytes, In in, Out out, int* count, int length, Test test) {
    return FlaggedIf(scratch, bytes, in, in, out, count, length, test);
  }
};

struct DevicePartition {
  template <typename In>
  static int Flagged(void* scratch, size_t& bytes, In in, const bool* flags, int* out, int* count,
                     int length) {
    return with_scratch(scratch, bytes, length, [&] {
      *count = 0;
      for (int k = 0, last = length; k < length; ++k) out[flags[k] ? (*count)++ : --last] = in[k];
    });
  }
};

struct DeviceRadixSort {
  static int SortPairs(void* scratch, size_t& bytes, const unsigned* keys, unsigned* keys_out,
                       const int* values, int* out, int length, int first_bit, int end_bit) {
    return with_scratch(scratch, bytes, length, [&] {
      unsigned digits = 1u << (end_bit - first_bit);
      for (unsigned digit = 0, at = 0; digit < digits; ++digit)
        for (int k = 0; k < length; ++k)
          if ((keys[k] >> first_bit) % digits == digit) keys_out[at] = keys[k], out[at++] = values[k];
    });
  }
};

struct DeviceRunLengthEncode {
  static int Encode(void* scratch, size_t& bytes, const int* in, int* keys_out, int* lengths,
                    int* count, int length) {
    return with_scratch(scratch, bytes, length, [&] {
      *count = 0;
      for (int k = 0; k < length; ++k) {
        if (!k || in[k] != in[k - 1]) keys_out[*count] = in[k], lengths[(*count)++] = 0;
        ++lengths[*count - 1];
      }
    });
  }
};

struct DeviceSegmentedReduce {
  static int Sum(void* scratch, size_t& bytes, const float* in, float* out, int segments,
                 const int* starts, const int* stops) {
    return with_scratch(scratch, bytes, segments, [&] {
      for (int segment = 0; segment < segments; ++segment) {
        out[segment] = 0;
        for (int k = starts[segment]; k < stops[segment]; ++k) out[segment] += in[k];
      }
    });
  }
};

struct DeviceScan {
  template <typename T>
  static int InclusiveSum(void* scratch, size_t& bytes, const T* in, T* out, int length) {
    return with_scratch(scratch, bytes, length, [&] {
      for (int k = 0; k < length; ++k) out[k] = in[k] + (k ? out[k - 1] : 0);
    });
  }
};
}  // namespace cub

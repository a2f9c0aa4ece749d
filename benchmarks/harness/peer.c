// What a careful programmer would write for one core, with the processor's own intrinsics.
// Each length is a multiple of 64, and each result has room for 64 more elements than it gets.

#include <stdint.h>
#if defined(__AVX2__)
#include <immintrin.h>
#endif

#if defined(__AVX512VBMI2__)

const char *instructions(void) { return "AVX-512 VBMI2"; }

int64_t flatnonzero(const uint8_t *mask, int64_t length, int32_t *out) {
  uint8_t numbers[64];
  for (int k = 0; k < 64; k++) numbers[k] = k;
  const __m512i lanes = _mm512_loadu_si512(numbers);
  int64_t count = 0;
  for (int64_t i = 0; i < length; i += 64) {
    __m512i flags = _mm512_loadu_si512(mask + i), first = _mm512_set1_epi32(i);
    __mmask64 set = _mm512_test_epi8_mask(flags, flags);
    __m512i packed = _mm512_mask_compress_epi8(lanes, set, lanes);
    int hits = __builtin_popcountll(set), stored = 0;
    do {
      __m512i wide = _mm512_cvtepu8_epi32(_mm512_castsi512_si128(packed));
      _mm512_storeu_si512(out + count + stored, _mm512_add_epi32(wide, first));
      packed = _mm512_alignr_epi32(packed, packed, 4);
      stored += 16;
    } while (stored < hits);
    count += hits;
  }
  return count;
}

int64_t compress(const uint8_t *mask, const float *values, int64_t length, float *out) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i += 64) {
    __m512i flags = _mm512_loadu_si512(mask + i);
    uint64_t set = _mm512_test_epi8_mask(flags, flags);
    for (int k = 0; k < 64; k += 16, set >>= 16) {
      __m512 x = _mm512_loadu_ps(values + i + k);
      _mm512_storeu_ps(out + count, _mm512_mask_compress_ps(x, (__mmask16)set, x));
      count += __builtin_popcount(set & 0xffff);
    }
  }
  return count;
}

int64_t cumsum(const int32_t *values, int64_t length, int32_t *out) {
  const __m512i zero = _mm512_setzero_si512(), last = _mm512_set1_epi32(15);
  __m512i carry = zero;
  for (int64_t i = 0; i < length; i += 16) {
    __m512i x = _mm512_loadu_si512(values + i);
    x = _mm512_add_epi32(x, _mm512_alignr_epi32(x, zero, 15));
    x = _mm512_add_epi32(x, _mm512_alignr_epi32(x, zero, 14));
    x = _mm512_add_epi32(x, _mm512_alignr_epi32(x, zero, 12));
    x = _mm512_add_epi32(x, _mm512_alignr_epi32(x, zero, 8));
    _mm512_storeu_si512(out + i, _mm512_add_epi32(x, carry));
    carry = _mm512_add_epi32(carry, _mm512_permutexvar_epi32(last, x));
  }
  return length;
}

#elif defined(__AVX2__)

const char *instructions(void) { return "AVX2"; }

static uint64_t hits_first[256];  // Entry b starts with the positions of b's set bits, a byte each.

__attribute__((constructor)) static void fill_table(void) {
  for (int byte = 0; byte < 256; byte++)
    for (int bit = 7; bit >= 0; bit--)
      if (byte >> bit & 1) hits_first[byte] = hits_first[byte] << 8 | bit;
}

static inline uint32_t pack(const uint8_t *mask) {
  __m256i flags = _mm256_loadu_si256((const __m256i *)mask);
  return ~_mm256_movemask_epi8(_mm256_cmpeq_epi8(flags, _mm256_setzero_si256()));
}

static inline __m256i positions(uint32_t set) {
  return _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(hits_first[set & 0xff]));
}

int64_t flatnonzero(const uint8_t *mask, int64_t length, int32_t *out) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i += 32) {
    uint32_t set = pack(mask + i);
    for (int k = 0; k < 32; k += 8, set >>= 8) {
      __m256i found = _mm256_add_epi32(positions(set), _mm256_set1_epi32(i + k));
      _mm256_storeu_si256((__m256i *)(out + count), found);
      count += __builtin_popcount(set & 0xff);
    }
  }
  return count;
}

int64_t compress(const uint8_t *mask, const float *values, int64_t length, float *out) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i += 32) {
    uint32_t set = pack(mask + i);
    for (int k = 0; k < 32; k += 8, set >>= 8) {
      __m256 x = _mm256_loadu_ps(values + i + k);
      _mm256_storeu_ps(out + count, _mm256_permutevar8x32_ps(x, positions(set)));
      count += __builtin_popcount(set & 0xff);
    }
  }
  return count;
}

int64_t cumsum(const int32_t *values, int64_t length, int32_t *out) {
  __m256i carry = _mm256_setzero_si256();
  for (int64_t i = 0; i < length; i += 8) {
    __m256i x = _mm256_loadu_si256((const __m256i *)(values + i));
    x = _mm256_add_epi32(x, _mm256_slli_si256(x, 4));  // within each half
    x = _mm256_add_epi32(x, _mm256_slli_si256(x, 8));
    x = _mm256_add_epi32(x, _mm256_shuffle_epi32(_mm256_permute2x128_si256(x, x, 0x08), 0xff));
    _mm256_storeu_si256((__m256i *)(out + i), _mm256_add_epi32(x, carry));
    carry = _mm256_add_epi32(carry, _mm256_permutevar8x32_epi32(x, _mm256_set1_epi32(7)));
  }
  return length;
}

#else

const char *instructions(void) { return "scalar"; }

int64_t flatnonzero(const uint8_t *mask, int64_t length, int32_t *out) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i++) out[count] = i, count += mask[i] != 0;
  return count;
}

int64_t compress(const uint8_t *mask, const float *values, int64_t length, float *out) {
  int64_t count = 0;
  for (int64_t i = 0; i < length; i++) out[count] = values[i], count += mask[i] != 0;
  return count;
}

int64_t cumsum(const int32_t *values, int64_t length, int32_t *out) {
  uint32_t sum = 0;
  for (int64_t i = 0; i < length; i++) out[i] = sum += values[i];
  return length;
}

#endif

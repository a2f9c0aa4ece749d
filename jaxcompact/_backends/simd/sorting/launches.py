"""Launches the kernels that sort or select the keys in each row of a matrix."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxcompact._backends.simd.kernel import Kernel
from jaxcompact._backends.simd.lang import Record
from jaxcompact._backends.simd.launch import Launch, nbytes
from jaxcompact._backends.simd.sorting import counting_sort, sample_sort, survey, top_k
from jaxcompact._backends.simd.sorting.packed_keys import SortRecord, SortType
from jaxcompact._backends.simd.sorting.restore import SortRestoreKernel
from jaxcompact._backends.simd.sorting.whole_rows import SHORT_ROW_LANES, SortRowsKernel
from jaxcompact._backends.simd.tuning import SimdTuning
from jaxcompact._core.types import ceil_div, round_up

Results = tuple[Any, Any]  # the keys and their indices, each of which may be None


@dataclasses.dataclass(frozen=True)
class RowSort:
    tuning: SimdTuning
    kind: SortType
    keys: Array
    kept: int  # how many of each row's keys the results have
    flushes_subnormals: bool = False

    def by_comparisons(self) -> Results:
        """With enough rows for the threads, sorts one after another. Otherwise they share each."""
        (rows, length), kind = self.keys.shape, self.kind
        chunks, buckets = self._choose_chunks_and_buckets()
        cost = self.keys.size * kind.packed.bytes * self.tuning.sorted_byte_cost
        if buckets == 1:
            launch, record = self._start(chunks)
            record = self._with_results(launch, record, self.kept, sorted_at_once=length)
            record = record.replace(altered=launch.result((rows, 1), bool))
            lanes = next((lanes for lanes in SHORT_ROW_LANES if length <= lanes), None)
            *outputs, altered = _run(launch, SortRowsKernel(kind, lanes), [record], rows, cost)
        else:
            outputs, altered = self._by_sample_sort(chunks, buckets, cost)
        sorted_keys, indices = self._results(outputs)
        if kind.alters_keys:
            launch, record = self._start(chunks)
            buffers = {"altered": launch.operand(altered)}
            record = record.replace(sorted_keys=launch.result_in_place_of(sorted_keys), **buffers)
            kernel = SortRestoreKernel(kind.of_keys_alone())
            (sorted_keys,) = _run(launch, kernel, [record], rows, cost=0)
        return sorted_keys, indices

    def _by_sample_sort(self, chunks: int, buckets: int, cost: int) -> tuple[list[Array], Array]:
        """Returns the outputs of the last kernel, and the flags of the altered chunks."""
        (rows, length), kind, (limb, limbs) = self.keys.shape, self.kind, self.kind.packed
        own = sample_sort.BucketsRecord(buckets=buckets)
        launch, record = self._start(chunks)
        room = launch.result((limbs, rows, buckets * sample_sort.OVERSAMPLING), limb)
        records = [record, own.replace(samples=room)]
        (samples,) = _run(launch, sample_sort.SortSampleKernel(kind), records, rows, cost=0)

        launch, record = self._start(chunks)
        records = [
            record.replace(altered=launch.result((rows, chunks), bool)),
            own.replace(
                samples=launch.operand(samples),
                partitioned=launch.result((limbs, rows, length), limb),
                offsets=launch.result((rows, chunks, buckets + 1), np.int64),
            ),
        ]
        kernel = sample_sort.SortSplitKernel(kind)
        altered, partitioned, offsets = _run(launch, kernel, records, rows * chunks, cost)

        launch, record = self._start(chunks, reads_keys=False)
        records = [
            self._with_results(launch, record, self.kept, sorted_at_once=length),
            own.replace(partitioned=launch.operand(partitioned), offsets=launch.operand(offsets)),
        ]
        last = sample_sort.SortBucketsKernel(kind)
        return _run(launch, last, records, rows * buckets, cost), altered

    def survey(self, most_digits: int) -> list[Array]:
        """Returns a `survey.Verdict`, and the `survey.DigitRule` for `by_counting`."""
        launch, record = self._start(chunks=1)
        own = survey.SurveyRecord(
            most_digits=most_digits,
            verdict=launch.result((), np.int32),
            rule=launch.result((survey.DigitRule.size() + survey.MOST_VALUES,), np.int64),
        )
        return _run(launch, survey.SortSurveyKernel(self.kind.of_keys_alone()), [record, own], 1, 0)

    def by_counting(self, rule: Array, most_digits: int) -> Results:
        rows, length = self.keys.shape
        room = round_up(max(most_digits, survey.MOST_VALUES), counting_sort.LANES)
        # Keep the chunks few and long, since each one reads the counts of all the others.
        chunks = max(min(self.tuning.many_rows // (2 * rows), length // (2 * room)), 1)
        cost = self.keys.size * self.tuning.counted_key_cost
        launch, record = self._start(chunks)
        own = counting_sort.CountingRecord(
            most_digits=room,
            rule=launch.operand(rule),
            digits=launch.result((rows, length), np.uint16),
            counts=launch.result((rows, chunks, room), np.int32),
        )
        kernel = counting_sort.SortCountKernel(self.kind.of_keys_alone())
        digits, counts = _run(launch, kernel, [record, own], rows * chunks, cost)

        launch, record = self._start(chunks)
        operands = {"rule": rule, "digits": digits, "counts": counts}
        own = own.replace(**{name: launch.operand(x) for name, x in operands.items()})
        records = [self._with_results(launch, record, length), own]
        last = counting_sort.SortPlaceKernel(self.kind)
        return self._results(_run(launch, last, records, rows * chunks, cost))

    def by_filter(self, chunks: int) -> Results:
        """The results have the `kept` best keys of one chunk after another."""
        (rows, length), (launch, record) = self.keys.shape, self._start(chunks)
        own, capacity = top_k.top_k_record(length // chunks, self.kept)
        record = self._with_results(launch, record, chunks * self.kept, capacity, chunks)
        sorted_bytes = rows * chunks * capacity * self.kind.packed.bytes
        cost = nbytes(self.keys) + sorted_bytes * self.tuning.sorted_byte_cost
        kernel = top_k.TopKKernel(self.kind)
        return self._results(_run(launch, kernel, [record, own], rows * chunks, cost))

    def _start(self, chunks: int, reads_keys: bool = True) -> tuple[Launch, SortRecord]:
        (rows, length), launch = self.keys.shape, Launch(self.tuning)
        # Never flush float16: XLA compares it in float32, where its subnormal numbers are normal.
        flushes = self.flushes_subnormals and self.kind.is_float and self.keys.dtype != np.float16
        return launch, SortRecord(
            rows=rows,
            length=length,
            kept=self.kept,
            chunks=chunks,
            least_nonzero=1 << jnp.finfo(self.keys.dtype).nmant if flushes else 1,
            keys=launch.operand(self.keys) if reads_keys else 0,
        )

    def _with_results(
        self,
        launch: Launch,
        record: SortRecord,
        width: int,
        sorted_at_once: int = 0,
        rooms: int = 1,
    ) -> SortRecord:
        """Adds results of `width` columns, and for each row `rooms` times the room to sort in."""
        kind, rows = self.kind, self.keys.shape[0]
        if kind.stores_keys:
            record = record.replace(sorted_keys=launch.result((rows, width), kind.key_dtype))
        if kind.index_dtype is not None:
            record = record.replace(indices=launch.result((rows, width), kind.index_dtype))
        if sorted_at_once <= kind.packed.most_in_scratch:
            return record
        if kind.packed.bytes == kind.key_dtype.itemsize and width == rooms * sorted_at_once:
            return record.replace(spare=record.sorted_keys)  # Sort within the result itself.
        size = rows * rooms * sorted_at_once
        spare = launch.result((kind.packed.limbs, size), kind.packed.dtype)
        return record.replace(spare=spare, spare_limb_stride=size)

    def _results(self, outputs: Sequence[Array]) -> Results:
        stores_keys, has_indices = self.kind.stores_keys, self.kind.index_dtype is not None
        return outputs[0] if stores_keys else None, outputs[stores_keys] if has_indices else None

    def _choose_chunks_and_buckets(self) -> tuple[int, int]:
        (rows, length), tuning = self.keys.shape, self.tuning
        row_bytes = length * self.kind.packed.bytes
        longest = (
            tuning.longest_whole_row_bytes if rows >= tuning.many_rows else tuning.bucket_bytes
        )
        if row_bytes <= longest or length <= SHORT_ROW_LANES[-1]:
            return 1, 1
        wanted = min(ceil_div(row_bytes, tuning.bucket_bytes), tuning.most_buckets)
        return max(wanted // 2, 2), 1 << (wanted - 1).bit_length()


def _run(
    launch: Launch, kernel: Kernel, records: Sequence[Record], items: int, cost: int
) -> list[Array]:
    launch.add_kernel(kernel, *records)
    return launch.run(items, cost=cost)

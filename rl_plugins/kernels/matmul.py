"""Matrix products for the compiled route.

BLAS repacks both operands on every call, which adds about 50% for a 64×64 layer, and it may not use the CPU's
widest vectors. So BLAS gets only large products, and only if `uses_blas`, which is for more than two threads.
The other products keep one tile of the result in vector registers. A MAC is one multiply-add.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from rl_plugins.kernels.jit import helper, reshape_view
from rl_plugins.kernels.threads import make_fork_join
from rl_plugins_envs.numba_internals import HAS_AVX512, JIT_ENABLED, cgutils

# Vector registers hold the tile: twelve of AVX2's sixteen, or sixteen of AVX-512's thirty-two.
TILE_ROWS, SHORT_TILE_ROWS = 8 if HAS_AVX512 else 6, 4
TILE_COLUMNS, WIDE_TILE_COLUMNS = 16, 32
# The side of the squares in which a matrix is transposed, and the number of dot products computed together.
# It divides TILE_COLUMNS.
SQUARE_SIZE = 8
DEPTH_BLOCK = 128  # the terms of a sum that are added in one pass, so that their operands stay in the cache
LANES = 16 if HAS_AVX512 else 8  # of a vector register
# The smallest products for which the second thread is offered half, and for which BLAS's threads are faster.
MIN_MACS_FOR_THREAD, MIN_MACS_FOR_BLAS, MIN_COLUMN_MACS_FOR_BLAS = 2**21, 2**23, 2**21


@helper
def multiply_matrices(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, bias: np.ndarray | None, uses_blas: bool
) -> None:
    """Compute out = a @ b + bias[:, None] in float32. `a` may be transposed, and `bias` may be None."""
    mac_count = a.size * out.shape[1]
    if not JIT_ENABLED or out.shape[1] % TILE_COLUMNS or (uses_blas and mac_count >= MIN_MACS_FOR_BLAS):
        _multiply_with_blas(a, b, out)
        _add_bias(bias, out)
    elif mac_count < MIN_MACS_FOR_THREAD:
        _multiply_tiles(a, b, out, bias, np.int64(0), len(out))
    else:
        middle = len(out) // (2 * TILE_ROWS) * TILE_ROWS
        _multiply_both_halves(True, (a, b, out, bias, middle, len(out)), (a, b, out, bias, 0, middle))


@helper
def _multiply_tiles(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, bias: np.ndarray | None, start: int | np.int64, stop: int
) -> None:
    """Compute rows `start` to `stop` of the result of `multiply_matrices`."""
    wide_columns = out.shape[1] // WIDE_TILE_COLUMNS * WIDE_TILE_COLUMNS if HAS_AVX512 else 0
    for depth_start in range(0, max(len(b), 1), DEPTH_BLOCK):
        for row in range(start, stop, TILE_ROWS):
            for column in range(0, wide_columns, WIDE_TILE_COLUMNS):
                _accumulate_tile(a, b, out, bias, row, column, depth_start, TILE_ROWS, WIDE_TILE_COLUMNS)
            for column in range(wide_columns, out.shape[1], TILE_COLUMNS):
                if len(out) - row > SHORT_TILE_ROWS:
                    _accumulate_tile(a, b, out, bias, row, column, depth_start, TILE_ROWS, TILE_COLUMNS)
                else:
                    _accumulate_tile(a, b, out, bias, row, column, depth_start, SHORT_TILE_ROWS, TILE_COLUMNS)


_multiply_both_halves = make_fork_join(_multiply_tiles)


@helper
def multiply_column(a: np.ndarray, b: np.ndarray, out: np.ndarray, bias: np.ndarray) -> None:
    """Compute out = a @ b + bias[:, None], for a `b` of one column and a C-contiguous `a`."""
    if JIT_ENABLED and a.size < MIN_COLUMN_MACS_FOR_BLAS:
        _compute_dot_products(a, reshape_view(b, (1, len(b))), out)
    else:
        _multiply_with_blas(a, b, out)
    column = reshape_view(out, (len(out),))
    for i in range(len(column)):
        column[i] += bias[i]


@helper
def multiply_transposed(
    a: np.ndarray, b: np.ndarray, out: np.ndarray, scratch: np.ndarray, uses_blas: bool
) -> None:
    """Compute out = a @ b.T. `scratch` has the shape of `b`."""
    if not JIT_ENABLED or (uses_blas and a.size * len(b) >= MIN_MACS_FOR_BLAS):
        _multiply_with_blas(a, b.T, out)
    elif b.shape[1] == 1 and len(b) % TILE_COLUMNS == 0:
        multiply_matrices(a, reshape_view(b, (1, len(b))), out, None, uses_blas)
    elif len(a) < SQUARE_SIZE:
        _compute_dot_products(b, a, out.T)
    elif len(b) % TILE_COLUMNS or b.shape[1] % SQUARE_SIZE:
        _compute_dot_products(a, b, out)
    else:
        transposed = reshape_view(scratch, (b.shape[1], b.shape[0]))
        for row in range(0, len(b), SQUARE_SIZE):
            for column in range(0, len(transposed), SQUARE_SIZE):
                _transpose_square(b, transposed, row, column)
        multiply_matrices(a, transposed, out, None, uses_blas)


@helper
def add_sparse_product(
    rows: np.ndarray, columns: np.ndarray, values: np.ndarray, b: np.ndarray, out: np.ndarray
) -> None:
    """Add a @ b to `out`, where a[rows[i], columns[i]] = values[i].

    The width of `out` must be a multiple of TILE_COLUMNS.
    """
    for first_column in range(0, out.shape[1], TILE_COLUMNS):
        for i in range(len(values)):
            _add_scaled_row(b, out, columns[i], rows[i], first_column, values[i])


@helper
def _compute_dot_products(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    """Compute out = a @ b.T, for an `out` whose shape is not a whole number of tiles."""
    full_rows = len(a) // SQUARE_SIZE * SQUARE_SIZE  # A bounds check on every row would add 50%.
    for row in range(0, full_rows, SQUARE_SIZE):
        for column in range(len(b)):
            _compute_row_dot_products(a, b, out, row, column, True)
    for column in range(len(b) if full_rows < len(a) else 0):
        _compute_row_dot_products(a, b, out, full_rows, column, False)


@helper
def _add_bias(bias: np.ndarray | None, out: np.ndarray) -> None:
    if bias is not None:
        for i in range(len(out)):
            value = bias[i]
            for j in range(out.shape[1]):
                out[i, j] += value


@register_jitable(_nrt=True)  # np.dot does not compile without reference counts.
def _multiply_with_blas(a: np.ndarray, b: np.ndarray, out: np.ndarray) -> None:
    np.dot(a, b, out)


# The following are written in LLVM IR: numba has no vector type, and LLVM does not find these loop orders.


class _Operands:
    """An emitter of LLVM instructions that access an intrinsic's array arguments, by argument index."""

    def __init__(self, context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        self._context, self._builder, self._types, self._values = context, builder, signature.args, arguments

    def get_shape(self, operand: int) -> list[Any]:
        return cgutils.unpack_tuple(self._builder, self._get_array(operand).shape)

    def get_pointer(self, operand: int, *index: Any, lanes: int = 0) -> Any:
        """Return a pointer to the element at `index`, or to a vector of `lanes` elements from there."""
        array_type, array = self._types[operand], self._get_array(operand)
        pointer = cgutils.get_item_pointer(self._context, self._builder, array_type, array, index)
        return self._builder.bitcast(pointer, _make_vector_type(lanes).as_pointer()) if lanes else pointer

    def get_row_indices(self, first_row: Any, row_count: int, is_in_bounds: bool = False) -> list[Any]:
        """Return `row_count` row indices of operand 0. Those that are out of bounds become `first_row`."""
        builder, row_limit = self._builder, self.get_shape(0)[0]
        rows = [builder.add(first_row, first_row.type(i)) for i in range(row_count)]
        return (
            rows
            if is_in_bounds
            else [builder.select(builder.icmp_signed("<", i, row_limit), i, first_row) for i in rows]
        )

    def _get_array(self, operand: int) -> Any:
        return self._context.make_array(self._types[operand])(
            self._context, self._builder, self._values[operand]
        )


def _make_vector_type(lanes: int) -> Any:
    return ir.VectorType(ir.FloatType(), lanes)


def _emit_shuffle(builder: Any, a: Any, b: Any, lanes: Iterable[int]) -> Any:
    lanes = list(lanes)
    return builder.shuffle_vector(a, b, ir.VectorType(ir.IntType(32), len(lanes))(lanes))


def _emit_broadcast(builder: Any, value: Any, lanes: int) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return _emit_shuffle(builder, first, first, [0] * lanes)


def _emit_multiply_add(builder: Any, total: Any, a: Any, b: Any) -> None:
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


@intrinsic(prefer_literal=True)
def _accumulate_tile(
    typing_context: Any,
    a: Any,
    b: Any,
    out: Any,
    bias: Any,
    row: Any,
    column: Any,
    depth_start: Any,
    height: Any,
    width: Any,
) -> Any:
    """Add DEPTH_BLOCK terms from `depth_start` to the sums in the tile of `out` at (row, column)."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operands, lanes = _Operands(context, builder, signature, arguments), width.literal_value
        rows, first_column = operands.get_row_indices(arguments[4], height.literal_value), arguments[5]

        def load_broadcast(operand: int, *index: Any) -> Any:
            return _emit_broadcast(builder, builder.load(operands.get_pointer(operand, *index)), lanes)

        biases = [
            _make_vector_type(lanes)(None) if bias == types.none else load_broadcast(3, i) for i in rows
        ]
        totals = [cgutils.alloca_once_value(builder, value) for value in biases]
        start, depth = arguments[6], operands.get_shape(0)[1]
        with builder.if_then(cgutils.is_true(builder, start)):
            for i, total in zip(rows, totals, strict=True):
                builder.store(
                    builder.load(operands.get_pointer(2, i, first_column, lanes=lanes), align=4), total
                )
        stop = builder.add(start, start.type(DEPTH_BLOCK))
        stop = builder.select(builder.icmp_signed("<", stop, depth), stop, depth)
        with cgutils.for_range_slice(builder, start, stop, start.type(1)) as (k, _):
            b_vector = builder.load(operands.get_pointer(1, k, first_column, lanes=lanes), align=4)
            for i, total in zip(rows, totals, strict=True):
                _emit_multiply_add(builder, total, load_broadcast(0, i, k), b_vector)
        for i, total in zip(rows, totals, strict=True):
            builder.store(builder.load(total), operands.get_pointer(2, i, first_column, lanes=lanes), align=4)

    return types.void(a, b, out, bias, types.intp, types.intp, types.intp, height, width), generate_code


@intrinsic
def _add_scaled_row(
    typing_context: Any, b: Any, out: Any, source: Any, target: Any, column: Any, x: Any
) -> Any:
    """Add x·b[source] to out[target], for TILE_COLUMNS columns from `column`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operands = _Operands(context, builder, signature, arguments)
        row, total = (
            operands.get_pointer(i, arguments[2 + i], arguments[4], lanes=TILE_COLUMNS) for i in (0, 1)
        )
        factor = _emit_broadcast(builder, arguments[5], TILE_COLUMNS)
        product = builder.fmul(factor, builder.load(row, align=4), flags=["contract"])
        builder.store(builder.fadd(builder.load(total, align=4), product, flags=["contract"]), total, align=4)

    return types.void(b, out, types.intp, types.intp, types.intp, types.float32), generate_code


@intrinsic(prefer_literal=True)
def _compute_row_dot_products(
    typing_context: Any, a: Any, b: Any, out: Any, row: Any, column: Any, is_in_bounds: Any
) -> Any:
    """Set out[i, column] = a[i]·b[column] for SQUARE_SIZE rows from `row`. `a` and `b` are C-contiguous."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operands, vector = _Operands(context, builder, signature, arguments), _make_vector_type(LANES)
        rows, j = (
            operands.get_row_indices(arguments[3], SQUARE_SIZE, is_in_bounds.literal_value),
            arguments[4],
        )
        depth = operands.get_shape(0)[1]
        totals = [cgutils.alloca_once_value(builder, vector(None)) for _ in rows]

        def add_products(k: Any, lanes: int) -> None:
            def load_padded(operand: int, i: Any) -> Any:
                """Load `lanes` elements of row `i`, padded with zeros to LANES."""
                values = builder.load(operands.get_pointer(operand, i, k, lanes=lanes), align=4)
                return _emit_shuffle(
                    builder, values, values.type(None), (min(n, lanes) for n in range(LANES))
                )

            b_vector = load_padded(1, j)
            for i, total in zip(rows, totals, strict=True):
                _emit_multiply_add(builder, total, load_padded(0, i), b_vector)

        vector_depth = builder.and_(depth, depth.type(-LANES))
        with cgutils.for_range_slice(builder, depth.type(0), vector_depth, depth.type(LANES)) as (k, _):
            add_products(k, LANES)
        for lanes in (bit for bit in (8, 4, 2, 1) if bit < LANES):  # the remainder of `depth`
            with builder.if_then(cgutils.is_true(builder, builder.and_(depth, depth.type(lanes)))):
                add_products(builder.and_(depth, depth.type(-2 * lanes)), lanes)
        # Adding pairs of lanes, log₂(SQUARE_SIZE) times, leaves one vector with each row's sum in its lane.
        sums = [builder.load(total) for total in totals]
        if LANES > SQUARE_SIZE:
            sums = [
                builder.fadd(
                    *(_emit_shuffle(builder, x, x, range(i, i + SQUARE_SIZE)) for i in (0, SQUARE_SIZE))
                )
                for x in sums
            ]
        neighbours, halves = ((0, 2, 8, 10, 4, 6, 12, 14), 1), ((0, 1, 2, 3, 8, 9, 10, 11), 4)
        for order, offset in (neighbours, neighbours, halves):
            sums = [
                builder.fadd(
                    _emit_shuffle(builder, *pair, order),
                    _emit_shuffle(builder, *pair, (i + offset for i in order)),
                )
                for pair in itertools.batched(sums, 2, strict=True)
            ]
        ends = [builder.ptrtoint(operands.get_pointer(2, i, j), j.type) for i in (rows[0], rows[-1])]
        are_adjacent = builder.icmp_signed("==", builder.sub(*ends[::-1]), j.type(4 * (SQUARE_SIZE - 1)))
        with builder.if_else(are_adjacent) as (contiguous, strided):
            with contiguous:
                builder.store(sums[0], operands.get_pointer(2, rows[0], j, lanes=SQUARE_SIZE), align=4)
            with strided:
                for lane, i in enumerate(rows):
                    builder.store(
                        builder.extract_element(sums[0], j.type(lane)), operands.get_pointer(2, i, j)
                    )

    return types.void(a, b, out, types.intp, types.intp, is_in_bounds), generate_code


@intrinsic
def _transpose_square(typing_context: Any, source: Any, target: Any, row: Any, column: Any) -> Any:
    """Transpose the square of `source` at (row, column) into `target`. Both are C-contiguous."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        operands, half = _Operands(context, builder, signature, arguments), SQUARE_SIZE // 2

        def get_row_pointers(operand: int, first_row: Any, first_column: Any) -> list[Any]:
            rows = (builder.add(first_row, first_row.type(i)) for i in range(SQUARE_SIZE))
            return [operands.get_pointer(operand, i, first_column, lanes=SQUARE_SIZE) for i in rows]

        rows = [builder.load(x, align=4) for x in get_row_pointers(0, *arguments[2:])]
        # Interleaving the upper half of the rows with the lower, log₂(SQUARE_SIZE) times, transposes them.
        orders = [[start + i // 2 + i % 2 * SQUARE_SIZE for i in range(SQUARE_SIZE)] for start in (0, half)]
        for _ in range(half.bit_length()):
            rows = [
                _emit_shuffle(builder, rows[i], rows[i + half], order)
                for i in range(half)
                for order in orders
            ]
        for values, pointer in zip(rows, get_row_pointers(1, *arguments[:1:-1]), strict=True):
            builder.store(values, pointer, align=4)

    return types.void(source, target, types.intp, types.intp), generate_code

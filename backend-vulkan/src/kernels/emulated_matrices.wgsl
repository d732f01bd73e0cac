// For `testing.rs`: cooperative matrices of side 16. A lane has EACH consecutive sums of one row, and that row of a left
// factor. A right factor stays in workgroup memory, since the kernels multiply it before their next barrier.
const EACH = ROWS * SIDE / SUBGROUP;

struct Factor { by_rows: bool, at: u32, stride: u32 }

fn emulated_row() -> u32 { return own_thread % ROWS; }

fn emulated_column() -> u32 { return own_thread % SUBGROUP / ROWS * EACH; }

fn held_octet(at: u32) -> mat2x4f {
    let words = bitcast<vec4u>(held[at]);
    return mat2x4f(from_f16(words.xy), from_f16(words.zw));
}

fn load_left(at: u32, stride: u32) -> mat4x4f {
    let low = held_octet(at + emulated_row() * stride);
    let high = held_octet(at + emulated_row() * stride + 1u);
    return mat4x4f(low[0], low[1], high[0], high[1]);
}

fn load_sums(at: u32, stride: u32) -> mat2x4f {
    let own = at + emulated_row() * stride + emulated_column() / 4u;
    return mat2x4f(held[own], held[own + EACH / 8u]);
}

fn store_sums(sums: mat2x4f, at: u32, stride: u32) {
    let own = at + emulated_row() * stride + emulated_column() / 4u;
    held[own] = sums[0];
    if EACH == 8u { held[own + 1u] = sums[1]; }
}

// 1 at `index`, among four places from `first` on.
fn one_at(index: u32, first: u32) -> vec4f { return vec4f(vec4u(index) == first + vec4u(0u, 1u, 2u, 3u)); }

fn multiply_add(left: mat4x4f, right: Factor, before: mat2x4f) -> mat2x4f {
    // The compiler cannot tell that this is 0, and would take minutes over these loops if it unrolled them.
    let zero = args.origin_z >> 31u;
    let column = emulated_column();
    var sums = before;
    if right.by_rows {
        for (var k = zero; k < SIDE; k++) {
            let factor = dot(left[0], one_at(k, 0u)) + dot(left[1], one_at(k, 4u)) + dot(left[2], one_at(k, 8u)) + dot(left[3], one_at(k, 12u));
            let row = held_octet(right.at + k * right.stride + column / 8u);
            sums += mat2x4f(select(row[0], row[1], column % 8u == 4u), row[1]) * factor;
        }
    } else {
        for (var j = zero; j < EACH; j++) {
            let low = held_octet(right.at + (column + j) * right.stride);
            let high = held_octet(right.at + (column + j) * right.stride + 1u);
            let product = dot(left[0], low[0]) + dot(left[1], low[1]) + dot(left[2], high[0]) + dot(left[3], high[1]);
            sums += mat2x4f(one_at(j, 0u), one_at(j, 4u)) * product;
        }
    }
    return sums;
}

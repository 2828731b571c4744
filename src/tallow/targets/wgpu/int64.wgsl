// int64 as its low and high words, since WGSL has only 32-bit scalars.

fn multiply_high(a: u32, b: u32) -> u32 {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

fn l_from_i32(x: i32) -> vec2<u32> { return vec2(bitcast<u32>(x), bitcast<u32>(x >> 31u)); }

fn l_add(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return vec2(a.x + b.x, a.y + b.y + u32(a.x + b.x < a.x)); }

fn l_sub(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> { return vec2(a.x - b.x, a.y - b.y - u32(a.x < b.x)); }

fn l_neg(x: vec2<u32>) -> vec2<u32> { return l_sub(vec2(0u), x); }

fn l_abs(x: vec2<u32>) -> vec2<u32> { return select(x, l_neg(x), x.y >= 0x80000000u); }

fn l_mul(a: vec2<u32>, b: vec2<u32>) -> vec2<u32> {
    return vec2(a.x * b.x, multiply_high(a.x, b.x) + a.x * b.y + a.y * b.x);
}

fn l_less(a: vec2<u32>, b: vec2<u32>) -> bool {
    return select(bitcast<i32>(a.y) < bitcast<i32>(b.y), a.x < b.x, a.y == b.y);
}

// Rounds once: the bits that don't fit the leading word only leave a mark in its last place.
fn l_to_f32(x: vec2<u32>) -> f32 {
    let size = l_abs(x);
    var result = f32(size.x);
    if size.y != 0u {
        let spare = countLeadingZeros(size.y);
        let leading = (size.y << spare) | ((size.x >> 1u) >> (31u - spare)) | u32((size.x << spare) != 0u);
        result = f32(leading) * bitcast<f32>((159u - spare) << 23u);
    }
    return select(result, -result, x.y >= 0x80000000u);
}

fn l_from_f32(x: f32) -> vec2<u32> {
    if (bitcast<u32>(x) & 0x7fffffffu) >= 0x5f000000u { return vec2(0u, 0x80000000u); }
    let high = trunc(abs(x) * 0x1p-32f);
    let size = vec2(u32(abs(x) - high * 0x1p32f), u32(high));
    return select(size, l_neg(size), x < 0.0);
}

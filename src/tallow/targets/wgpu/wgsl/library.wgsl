// Functions for where WGSL's own are undefined or too coarse. A shader gets only those that it calls.
//
// A compiler may assume that no float is NaN or infinite, so those are told by their bits, and are
// only ever selected, never computed by a built-in function outside its domain.

fn from_bits(bits: u32) -> f32 { return bitcast<f32>(bits); }

fn magnitude_bits(x: f32) -> u32 { return bitcast<u32>(x) & 0x7fffffffu; }

fn sign_bit(x: f32) -> u32 { return bitcast<u32>(x) & 0x80000000u; }

fn infinity() -> f32 { return from_bits(0x7f800000u); }

fn minus_infinity() -> f32 { return from_bits(0xff800000u); }

fn not_a_number() -> f32 { return from_bits(0x7fc00000u); }

fn is_nan(x: f32) -> bool { return magnitude_bits(x) > 0x7f800000u; }

fn is_finite(x: f32) -> bool { return magnitude_bits(x) < 0x7f800000u; }

fn ordered(a: f32, b: f32) -> bool { return max(magnitude_bits(a), magnitude_bits(b)) <= 0x7f800000u; }

fn with_sign(size: f32, like: f32) -> f32 { return from_bits(magnitude_bits(size) | sign_bit(like)); }

fn keep_nan(x: f32, result: f32) -> f32 { return select(result, x, is_nan(x)); }

fn f_neg(x: f32) -> f32 { return from_bits(bitcast<u32>(x) ^ 0x80000000u); }

fn f_min(a: f32, b: f32) -> f32 { return select(not_a_number(), select(a, b, b < a), ordered(a, b)); }

fn f_max(a: f32, b: f32) -> f32 { return select(not_a_number(), select(a, b, b > a), ordered(a, b)); }

// Division may be 2.5 units in the last place off, which must not put 6 / 3 below 2, and it is only
// defined for divisors from 2^-126 to 2^126.
fn f_div(a: f32, b: f32) -> f32 {
    let scale = select(1.0, 0.125, magnitude_bits(b) > 0x7e000000u);
    let quotient = (a * scale) / (b * scale);
    let whole = round(quotient);
    let exact = magnitude_bits(a) < 0x4b800000u && b == round(b) && whole * b == a && is_finite(b);
    return select(select(quotient, whole, exact), a * with_sign(infinity(), b), magnitude_bits(b) == 0u);
}

// Long division of the significands. WGSL's % rounds the quotient, and so loses the remainder.
fn f_fmod(a: f32, b: f32) -> f32 {
    let top = magnitude_bits(a);
    let bottom = magnitude_bits(b);
    if !is_finite(a) || is_nan(b) || bottom < 0x800000u { return not_a_number(); }
    if top < bottom { return a; }
    let divisor = (bottom & 0x7fffffu) | 0x800000u;
    var rest = ((top & 0x7fffffu) | 0x800000u) % divisor;
    for (var left = (top >> 23u) - (bottom >> 23u); left > 0u; left -= min(left, 8u)) {
        rest = (rest << min(left, 8u)) % divisor;
    }
    return with_sign((f32(rest) * 0x1p-23f) * from_bits(bottom & 0x7f800000u), a);
}

fn f_mod(a: f32, b: f32) -> f32 {
    let rest = f_fmod(a, b);
    if magnitude_bits(rest) == 0u { return with_sign(rest, b); }
    return select(rest, rest + b, sign_bit(rest) != sign_bit(b));
}

fn f_sqrt(x: f32) -> f32 {
    if magnitude_bits(x) == 0u { return x; }
    if sign_bit(x) != 0u { return not_a_number(); }
    return select(x, sqrt(x), is_finite(x));
}

fn power_of_two(n: i32) -> f32 { return from_bits(u32(n + 127) << 23u); }

fn f_exp(x: f32) -> f32 {
    let inside = clamp(x, -104.0, 89.0);
    let n = round(inside * 1.442695041);
    // log(2) in two parts; the first has so few bits that its product with n is exact. The
    // minimum changes no value, but keeps a compiler from adding the parts up again.
    let rest = fma(n, 2.12194440e-4, min(fma(n, -0.693359375, inside), 1.0));
    let half = i32(n) >> 1u;
    let result = (exp(rest) * power_of_two(half)) * power_of_two(i32(n) - half);
    return keep_nan(x, select(result, infinity(), x > 88.722835));
}

fn f_expm1(x: f32) -> f32 {
    let high = 1.0 / 120.0 + x * (1.0 / 720.0 + x * (1.0 / 5040.0 + x * (1.0 / 40320.0)));
    let series = x + x * x * (0.5 + x * (1.0 / 6.0 + x * (1.0 / 24.0 + x * high)));
    return select(f_exp(x) - 1.0, series, magnitude_bits(x) < 0x3f000000u);
}

// log((1 + s) / (1 - s)) for |s| up to 0.2.
fn log_series(s: f32) -> f32 {
    let q = s * s;
    return 2.0 * s + s * q * (2.0 / 3.0 + q * (2.0 / 5.0 + q * (2.0 / 7.0 + q * (2.0 / 9.0))));
}

// WGSL bounds only the absolute error of log near 1.
fn f_log(x: f32) -> f32 {
    if magnitude_bits(x) == 0u { return minus_infinity(); }
    if sign_bit(x) != 0u { return not_a_number(); }
    if !is_finite(x) { return x; }
    let subnormal = bitcast<u32>(x) < 0x800000u;
    let moved = bitcast<i32>(select(x, f32(bitcast<u32>(x)), subnormal)) - 0x3f3504f3;
    let n = f32((moved >> 23u) - select(0, 149, subnormal));
    let m = bitcast<f32>((moved & 0x7fffff) + 0x3f3504f3);  // From sqrt(1/2) to sqrt(2).
    return fma(n, 0.693359375, fma(n, -2.12194440e-4, log_series((m - 1.0) / (m + 1.0))));
}

fn f_log1p(x: f32) -> f32 {
    return select(f_log(1.0 + x), log_series(x / (2.0 + x)), magnitude_bits(x) < 0x3ea00000u);
}

// WGSL's pow is undefined for a negative base and inexact for whole numbers.
fn f_pow(a: f32, b: f32) -> f32 {
    if magnitude_bits(b) == 0u || bitcast<u32>(a) == 0x3f800000u { return 1.0; }
    if !ordered(a, b) { return not_a_number(); }
    let whole = !is_finite(b) || b == round(b);
    if !whole && is_finite(a) && a < 0.0 { return not_a_number(); }
    var size = 1.0;
    if whole && abs(b) <= 64.0 {
        var square = abs(a);
        for (var left = u32(abs(b)); left > 0u; left >>= 1u) {
            size = select(size, size * square, (left & 1u) != 0u);
            square *= square;
        }
        size = select(size, f_div(1.0, size), b < 0.0);
    } else if abs(a) != 1.0 {
        size = f_exp(b * f_log(abs(a)));
    }
    let odd = whole && magnitude_bits(b) < 0x4b800000u && (i32(b) & 1) != 0;
    return select(size, with_sign(size, a), odd);
}

// Some drivers' tanh overflows to NaN.
fn f_tanh(x: f32) -> f32 {
    let grown = f_expm1(2.0 * min(abs(x), 10.0));
    return keep_nan(x, with_sign(select(min(grown / (grown + 2.0), 1.0), 1.0, abs(x) > 9.1), x));
}

fn f_sigmoid(x: f32) -> f32 {
    let small = f_exp(-abs(x));
    return keep_nan(x, select(1.0, small, x < 0.0) / (1.0 + small));
}

// Taylor's series below 1; above it, formula 7.1.26 of Abramowitz and Stegun.
fn f_erf(x: f32) -> f32 {
    let size = min(abs(x), 5.0);
    let q = size * size;
    let tail = -1.0 / 1320.0 + q * (1.0 / 9360.0 + q * (-1.0 / 75600.0 + q * (1.0 / 685440.0 - q / 6894720.0)));
    let near = 1.0 + q * (-1.0 / 3.0 + q * (0.1 + q * (-1.0 / 42.0 + q * (1.0 / 216.0 + q * tail))));
    let t = 1.0 / (1.0 + 0.3275911 * size);
    let far = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
    return keep_nan(x, with_sign(select(1.0 - far * exp(-q), 1.128379167 * size * near, size < 1.0), x));
}

fn multiply_high(a: u32, b: u32) -> u32 {
    let first = (a >> 16u) * (b & 0xffffu) + (((a & 0xffffu) * (b & 0xffffu)) >> 16u);
    let second = (a & 0xffffu) * (b >> 16u) + (first & 0xffffu);
    return (a >> 16u) * (b >> 16u) + (first >> 16u) + (second >> 16u);
}

// 32 bits of 2 / pi, from the one that is `first` - 64 places after the point.
fn bits_of_two_over_pi(first: u32) -> u32 {
    var words = array<u32, 10>(
        0u, 0u, 0xa2f9836eu, 0x4e441529u, 0xfc2757d1u, 0xf534ddc0u, 0xdb629599u, 0x3c439041u, 0xfe5163abu, 0xdebbc561u);
    let shift = first & 31u;
    return (words[first >> 5u] << shift) | ((words[(first >> 5u) + 1u] >> 1u) >> (31u - shift));
}

// WGSL's sin and cos are good to 11 bits, and only from -pi to pi. This takes away whole quarter turns
// in integers, which holds for any size.
fn sine_and_cosine(x: f32) -> vec2<f32> {
    if !is_finite(x) { return vec2(not_a_number()); }
    var r = abs(x);
    var quadrant = 0u;
    if r > 0.78 {
        let m = (bitcast<u32>(r) & 0x7fffffu) | 0x800000u;
        let first = (bitcast<u32>(r) >> 23u) - 88u;
        let middle = bits_of_two_over_pi(first + 32u);
        let low = m * middle + multiply_high(m, bits_of_two_over_pi(first + 64u));
        let turn = m * bits_of_two_over_pi(first) + multiply_high(m, middle) + u32(low < m * middle);
        quadrant = (turn + 0x20000000u) >> 30u;
        let rest = f32(bitcast<i32>(turn - (quadrant << 30u) + (low >> 31u))) + f32(bitcast<i32>(low)) * 0x1p-32f;
        r = rest * 1.4629180793e-9;  // 2 pi / 2^32
    }
    let q = r * r;
    let s = r + r * q * (-1.0 / 6.0 + q * (1.0 / 120.0 + q * (-1.0 / 5040.0 + q / 362880.0)));
    let c = 1.0 + q * (-0.5 + q * (1.0 / 24.0 + q * (-1.0 / 720.0 + q * (1.0 / 40320.0 - q / 3628800.0))));
    let turned = select(vec2(s, c), vec2(c, -s), (quadrant & 1u) != 0u) * select(1.0, -1.0, quadrant >= 2u);
    return vec2(from_bits(bitcast<u32>(turned.x) ^ sign_bit(x)), turned.y);
}

fn f_sin(x: f32) -> f32 { return sine_and_cosine(x).x; }

fn f_cos(x: f32) -> f32 { return sine_and_cosine(x).y; }

fn f_tan(x: f32) -> f32 {
    let both = sine_and_cosine(x);
    return both.x / both.y;
}

// WGSL's atan may be 4096 units in the last place off.
fn f_atan(x: f32) -> f32 {
    let size = min(abs(x), 1e30);
    var t = size;
    var base = 0.0;
    if size > 2.414213562 {
        t = -1.0 / size;
        base = 1.570796327;
    } else if size > 0.414213562 {
        t = (size - 1.0) / (size + 1.0);
        base = 0.785398163;
    }
    let q = t * t;
    let tail = 1.0 / 9.0 + q * (-1.0 / 11.0 + q * (1.0 / 13.0 + q * (-1.0 / 15.0 + q / 17.0)));
    return keep_nan(x, with_sign(base + (t + t * q * (-1.0 / 3.0 + q * (0.2 + q * (-1.0 / 7.0 + q * tail)))), x));
}

fn f_asin(x: f32) -> f32 { return f_atan(f_div(x, f_sqrt((1.0 - x) * (1.0 + x)))); }

fn f_acos(x: f32) -> f32 { return 2.0 * f_atan(f_sqrt(f_div(1.0 - x, 1.0 + x))); }

fn f_cosh(x: f32) -> f32 {
    let root = f_exp(0.5 * abs(x));
    return (0.5 * root) * root + 0.5 * f_exp(-abs(x));
}

fn f_sinh(x: f32) -> f32 {
    let grown = f_expm1(abs(x));
    let near = 0.5 * (grown + grown / (grown + 1.0));
    return with_sign(select(f_cosh(x), near, magnitude_bits(x) < 0x41200000u), x);
}

fn f_asinh(x: f32) -> f32 {
    let size = abs(x);
    if magnitude_bits(x) > 0x46000000u { return with_sign(f_log(size) + 0.693147181, x); }
    return with_sign(f_log1p(size + size * size / (1.0 + sqrt(size * size + 1.0))), x);
}

fn f_acosh(x: f32) -> f32 {
    if is_nan(x) || x < 1.0 { return not_a_number(); }
    if x > 8192.0 { return f_log(x) + 0.693147181; }
    return f_log1p((x - 1.0) + f_sqrt((x - 1.0) * (x + 1.0)));
}

fn f_atanh(x: f32) -> f32 { return with_sign(0.5 * f_log1p(f_div(2.0 * abs(x), 1.0 - abs(x))), x); }

// The nearest float16, ties to even. WGSL's quantizeToF16 may round either way and flush.
fn to_half(x: f32) -> f32 {
    let bits = magnitude_bits(x);
    let normal = from_bits((bits + 0xfffu + ((bits >> 13u) & 1u)) & 0xffffe000u);
    let size = select(normal, round(abs(x) * 0x1p24f) * 0x1p-24f, bits < 0x38800000u);
    return keep_nan(x, with_sign(select(size, infinity(), bits >= 0x477ff000u), x));
}

// Integers. WGSL gives the dividend for a zero divisor, takes shift counts modulo 32, and some
// drivers get the remainder of a negative number wrong.

fn u_div(a: u32, b: u32) -> u32 { return select(a / b, 0u, b == 0u); }

fn i_div(a: i32, b: i32) -> i32 { return select(a / b, 0, b == 0); }

fn i_fmod(a: i32, b: i32) -> i32 { return select(a - (a / b) * b, 0, b == 0 || b == -1); }

fn i_mod(a: i32, b: i32) -> i32 {
    let rest = i_fmod(a, b);
    return select(rest, rest + b, rest != 0 && (rest ^ b) < 0);
}

// int64, as its low and high words.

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
        result = f32(leading) * power_of_two(32 - i32(spare));
    }
    return select(result, -result, x.y >= 0x80000000u);
}

fn l_from_f32(x: f32) -> vec2<u32> {
    if magnitude_bits(x) >= 0x5f000000u { return vec2(0u, 0x80000000u); }
    let high = trunc(abs(x) * 0x1p-32f);
    let size = vec2(u32(abs(x) - high * 0x1p32f), u32(high));
    return select(size, l_neg(size), x < 0.0);
}

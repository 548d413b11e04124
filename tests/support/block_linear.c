// c = a times the transpose of b, which reads each block format's bytes one element at a time.
// The macro T is the op's type, and GROUP the size of a group where the format leaves that open.
#include <math.h>
#include <stdint.h>
#include <string.h>

enum { plain, q4_0, q8_0, q8_1, q8_k, q4_k, q6_k, gptq, awq, mxfp4, nvfp4, fp8_block, fp8_rows };
enum {
    none, nibble_order, wrong_sub_scale, dropped_minimum, zero_off_by_one, dropped_last_block, half_accumulator,
    truncated_codes, groups_in_order, no_global_scale, first_tile_only, half_of_the_sum, saturated_block,
    scale_rounded_up
};

static int A, B, INSIDE, SUMS, ROUNDS, FAULT;

// Set the operands' formats, the one to which `a` is quantised, the form of the sum, and a fault.
void choose(int a, int b, int inside, int sums, int rounds, int fault) {
    A = a, B = b, INSIDE = inside, SUMS = sums, ROUNDS = rounds, FAULT = fault;
}

typedef struct { const uint8_t* bytes; const void* scales; const uint32_t* zeros; const int* groups; const float* global; } Tensor;
// An element is code * scale + offset. `sum` is what its block stores.
typedef struct { float code, scale, offset, sum; } Element;

static float half_at(const uint8_t* bytes) { _Float16 value; memcpy(&value, bytes, 2); return value; }
static int nibble(int byte, int is_high) { return byte >> 4 * (is_high ^ (FAULT == nibble_order)) & 15; }

static float e2m1(int code) {
    static const float sizes[] = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
    return code & 8 ? -sizes[code & 7] : sizes[code];
}

static float e4m3(int byte) {
    const int exponent = byte >> 3 & 15, fraction = byte & 7;
    const float size = (byte & 127) == 127 ? NAN : exponent ? (8 + fraction) * (1 << exponent) / 1024.f : fraction / 512.f;
    return byte & 128 ? -size : size;
}

static inline Element read(int format, Tensor t, int row, int i, int rows, int k) {
    const int at = row * k + i, off = FAULT == zero_off_by_one, wrong = FAULT == wrong_sub_scale;
    const uint8_t* p;
    switch (format) {
    case q4_0:
        p = t.bytes + at / 32 * 18;
        return (Element){nibble(p[2 + i % 16], i / 16 % 2), half_at(p), -(8 - off) * half_at(p)};
    case q8_0:
        p = t.bytes + at / 32 * 34;
        return (Element){(int8_t)p[2 + i % 32], half_at(p)};
    case q8_1:
        p = t.bytes + at / 32 * 36;
        return (Element){(int8_t)p[4 + i % 32], half_at(p), 0, half_at(p + 2)};
    case q8_k:
        p = t.bytes + at / 256 * 292;
        return (Element){(int8_t)p[4 + i % 256], *(const float*)p};
    case q4_k: {
        p = t.bytes + at / 256 * 144;
        const int j = i / 32 % 8, top = wrong ? 0 : 48;
        const int scale = j < 4 ? p[4 + j] & 63 : (p[8 + j] & 15) | (p[j] >> 2 & top);
        const int min = j < 4 ? p[8 + j] & 63 : p[8 + j] >> 4 | (p[4 + j] >> 2 & 48);
        const float offset = FAULT == dropped_minimum && j == 7 ? 0 : -half_at(p + 2) * min;
        return (Element){nibble(p[16 + j / 2 * 32 + i % 32], j % 2), half_at(p) * scale, offset};
    }
    case q6_k: {
        p = t.bytes + at / 256 * 210;
        const int side = i / 128 % 2, top = p[128 + side * 32 + i % 32] >> i / 32 % 4 * 2 & 3;
        const int code = nibble(p[side * 64 + i % 64], i / 64 % 2) + 16 * top;
        return (Element){code - 32 + off, half_at(p + 208) * (int8_t)p[192 + (i / 16 % 16 & ~wrong)]};
    }
    case gptq: {
        const int group = FAULT == groups_in_order ? i / GROUP : t.groups[i];
        const int code = ((const uint32_t*)t.bytes)[i / 8 * rows + row] >> i % 8 * 4 & 15;
        const int zero = (t.zeros[(group * rows + row) / 8] >> row % 8 * 4 & 15) + 1 - off;
        return (Element){code - zero, ((const T*)t.scales)[group * rows + row]};
    }
    case awq: {
        const int shift = 4 * (FAULT == nibble_order ? row % 8 : row % 8 / 2 + row % 2 * 4), group = i / GROUP;
        const int code = ((const uint32_t*)t.bytes)[(i * rows + row) / 8] >> shift & 15;
        const int zero = (t.zeros[(group * rows + row) / 8] >> shift & 15) + off;
        return (Element){code - zero, ((const T*)t.scales)[group * rows + row]};
    }
    case mxfp4: {
        const int exponent = ((const uint8_t*)t.scales)[at / 32];
        return (Element){e2m1(nibble(t.bytes[at / 2], i % 2)), exponent == 255 ? NAN : ldexpf(1, exponent - 127 - off)};
    }
    case nvfp4: {
        const float scale = e4m3(((const uint8_t*)t.scales)[at / 16 & ~wrong]);
        return (Element){e2m1(nibble(t.bytes[at / 2], i % 2)), scale * (FAULT == no_global_scale ? 1 : *t.global)};
    }
    case fp8_block:
        return (Element){e4m3(t.bytes[at]), ((const float*)t.scales)[(FAULT == first_tile_only ? 0 : row / GROUP) * (k / GROUP) + i / GROUP]};
    case fp8_rows:
        return (Element){e4m3(t.bytes[at]), ((const float*)t.scales)[at / GROUP]};
    }
    return (Element){((const T*)t.bytes)[at], 1};
}

static float to_e4m3(float x) {
    const float step = ldexpf(1, (fabsf(x) < 0x1p-6f ? -6 : ilogbf(x)) - 3);
    return rintf(x / step) * step;
}

// Returns the code of the nearest E2M1 number. A tie goes up.
static int to_e2m1(float x) {
    int code = 0;
    while (code < 7 && fabsf(x) >= (FAULT == truncated_codes ? e2m1(code + 1) : (e2m1(code) + e2m1(code + 1)) / 2)) code++;
    return code | (x < 0) << 3;
}

#define GIVEN_SCALE 0.03f

static void quantise_to_fp4(Element* block, int size, float peak) {
    int exponent;
    const int is_past_6 = frexpf(peak, &exponent) > 0.75f;
    float step = fmaxf(ldexpf(1, exponent - 3 + (FAULT == scale_rounded_up && is_past_6)), 0x1p-127f);
    if (INSIDE == nvfp4) step = to_e4m3(fminf(peak * (1 / 6.f) * (1 / GIVEN_SCALE), 448)) * GIVEN_SCALE;
    const float divisor = FAULT == wrong_sub_scale ? peak / 6 : step;
    for (int i = 0; i < size; i++) {
        block[i] = (Element){step ? e2m1(to_e2m1(block[i].code * (1 / divisor))) : 0, isfinite(peak) ? step : NAN};
    }
}

static void quantise(Element* row, int k) {
    const int size = INSIDE == q8_k ? 256 : INSIDE == fp8_rows ? GROUP : INSIDE == nvfp4 ? 16 : 32;
    for (Element* block = row; block < row + k; block += size) {
        float peak = 0, given = 0, codes = 0;
        for (int i = 0; i < size; i++) {
            if (fabsf(block[i].code) > peak || isnan(block[i].code)) peak = fabsf(block[i].code);
            given += block[i].code;
        }
        if (INSIDE == mxfp4 || INSIDE == nvfp4) {
            quantise_to_fp4(block, size, peak);
            continue;
        }
        const float largest = INSIDE == fp8_rows ? 448 : 127, step = peak / largest;
        for (int i = 0; i < size; i++) {
            const float ratio = step ? fminf(fmaxf(block[i].code / step, -largest), largest) : 0;
            codes += block[i].code = FAULT == truncated_codes ? truncf(ratio) : largest == 448 ? to_e4m3(ratio) : roundf(ratio);
        }
        for (int i = 0; i < size; i++) {
            block[i].scale = INSIDE == q8_0 || INSIDE == q8_1 ? (_Float16)step : step;
            if (INSIDE == q8_1) block[i].sum = (_Float16)(SUMS == 2 ? given : codes * step);
        }
    }
}

static float add(float total, float term) { return FAULT == half_accumulator ? (_Float16)(total + term) : total + term; }

// With SUMS, it multiplies codes, and corrects each 32 by the stored sum: 1 of the codes, or 2 of the given values.
static float dot(const Element* x, const Element* w, int k) {
    float total = 0;
    if (FAULT == dropped_last_block && k / 32 % 8 == 3) k -= 32;
    for (int i = 0; i < k && !SUMS; i++) {
        const float weight = w[i].offset ? w[i].code * w[i].scale + w[i].offset : w[i].code * w[i].scale;
        total = add(total, x[i].code * x[i].scale * (ROUNDS ? (T)weight : weight));
    }
    for (int i = 0; i < k && SUMS; i += 32) {
        int whole = 0;
        for (int j = i; j < i + 32; j++) whole += x[j].code * w[j].code;
        if (FAULT == saturated_block) whole = whole > 32767 ? 32767 : whole < -32768 ? -32768 : whole;
        total = add(total, whole * x[i].scale * w[i].scale + w[i].offset * x[i].sum / (FAULT == half_of_the_sum ? 2 : 1));
    }
    return total;
}

// Quantises each row of x to INSIDE, which is Q8_1, Q8_K, MXFP4, or FP8 with its scales in columns.
void store(const float* x, uint8_t* y, float* scales, int rows, int n) {
    Element row[n];
    for (int r = 0; r < rows; r++) {
        for (int i = 0; i < n; i++) row[i] = (Element){x[r * n + i]};
        quantise(row, n);
        for (int i = 0; i < n - 32 * (FAULT == dropped_last_block); i++) {
            const int at = r * n + i, code = isnan(row[i].code) ? 0 : row[i].code;
            if (INSIDE == q8_1) {
                const _Float16 pair[] = {row[i].scale, FAULT == half_of_the_sum ? row[i].sum / 2 : row[i].sum};
                memcpy(y + at / 32 * 36, pair, 4);
                y[at / 32 * 36 + 4 + i % 32] = code;
            } else if (INSIDE == mxfp4) {
                y[at / 2] = i % 2 ? y[at / 2] | to_e2m1(row[i].code) << 4 : to_e2m1(row[i].code);
                ((uint8_t*)scales)[at / 32] = isnan(row[i].scale) ? 255 : ilogbf(row[i].scale) + 127;
            } else if (INSIDE == q8_k) {
                uint8_t* block = y + at / 256 * 292;
                int16_t* sum = (int16_t*)(block + 260) + i / 16 % 16;
                // As ggml's may, the scale and the codes both have the other sign.
                *(float*)block = -row[i].scale, block[4 + i % 256] = -code;
                *sum = (i % (FAULT == half_of_the_sum ? 8 : 16) ? *sum : 0) - code;
            } else {
                for (y[at] = 0; y[at] < 126 && e4m3(y[at]) < fabsf(row[i].code);) y[at]++;
                y[at] |= row[i].code < 0 ? 128 : 0;
                scales[i / GROUP * rows + r] = row[i].scale;
            }
        }
    }
}

void linear(void* a, void* a_scales, float* a_global, void* b, void* b_scales, uint32_t* zeros, int* groups,
            float* b_global, T* c, int m, int n, int k) {
    Element x[k], w[k];
    for (int row = 0; row < m; row++) {
        for (int i = 0; i < k; i++) x[i] = read(A, (Tensor){a, a_scales, 0, 0, a_global}, row, i, m, k);
        if (INSIDE) quantise(x, k);
        for (int column = 0; column < n; column++) {
            for (int i = 0; i < k; i++) w[i] = read(B, (Tensor){b, b_scales, zeros, groups, b_global}, column, i, n, k);
            c[row * n + column] = dot(x, w, k);
        }
    }
}

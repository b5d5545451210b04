// Each primitive of device.cuh against its documented answer. The same program runs emulated and on
// a GPU, which holds the emulator to the hardware.
#include <cstring>

#include "checker.h"
#include "cuda/device.cuh"
#include "cuda/divisor.cuh"
#include "halves.h"

namespace dilconv::test {
namespace {

using namespace cuda;
using Word = std::uint32_t;
using Words = std::vector<Word>;

// One warp, whose lanes each turn kGiven words into kTaken.
constexpr int kGiven = 12, kTaken = 4;
using Given = Word[kGiven];
using Taken = Word[kTaken];

template <class Operation>
struct OneWarp {
  static constexpr int kThreads = kWarp;
  const Given* given;
  Taken* taken;

  DILCONV_DEVICE void operator()(Index) const {
    Operation::apply(given[thread_index()], taken[thread_index()]);
  }
};

template <class Operation>
void expect(const char* name, Words given, const std::function<Word(int lane, int i)>& answer) {
  describe_case(name);
  Words taken(kWarp * kTaken);
  Plan plan;
  plan.run = [](const Buffers& buffers, const Launch& on) {
    launch(OneWarp<Operation>{static_cast<Given*>(buffers[0]), static_cast<Taken*>(buffers[1])}, 1,
           kMostSharedBytes, on.stream);
  };
  execute(plan, {{given.data(), 4 * given.size()}, {taken.data(), 4 * taken.size()}});
  for (int i = 0; i < kWarp * kTaken; ++i) {
    const Word wanted = answer(i / kTaken, i % kTaken);
    if (taken[i] == wanted) continue;
    return fail("word " + std::to_string(i % kTaken) + " of lane " + std::to_string(i / kTaken) +
                " is " + std::to_string(taken[i]) + ", not " + std::to_string(wanted));
  }
}

template <class To, class From>
DILCONV_HOST_DEVICE To bits_as(From value) {
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
}

struct Shuffle {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    const auto all =
        shuffle(Pack<Word, 4>{{in[0], in[1], in[2], in[3]}}, static_cast<int>(in[4] % 64));
    for (int i = 0; i < kTaken; ++i) out[i] = all.at[i];
  }
};

struct Arithmetic {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    int quotient = static_cast<int>(in[0] >> 1);
    out[0] = Divisor((in[1] >> (1 + in[2] % 31)) | 1).peel(quotient);
    out[1] = quotient;
    out[2] = high_product(in[0], in[1]);
    const float x = 1 + static_cast<float>(in[0] % 4096) * 0x1p-13f;
    out[3] = bits_as<Word>(rounded_product(x, x) - 1);
  }
};

struct Conversions {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    const auto x = bits_as<float>(in[0]);
    out[0] = narrow<BFloat16>(x).bits * 0x10000u + narrow<Float16>(x).bits;
    out[1] = bits_as<Word>(widen(narrow<BFloat16>(x)));
    out[2] = bits_as<Word>(widen(narrow<Float16>(x)));
    out[3] =
        static_cast<Word>(narrow<std::int8_t>(std::rint(static_cast<float>(in[1] % 256) / 2 - 64)));
  }
};

struct ScaledLoads {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    out[0] = load_scaled(in, 2, 4);
    out[1] = load_scaled(reinterpret_cast<const Float16*>(in), 3, 4).bits;
    out[2] = load_scaled(zero<Word>(), in[0], 0);
    out[3] = load_scaled(zero<double>(), in[0], 0) != 0;
  }
};

struct PackedLoads {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    out[0] = load_scaled(reinterpret_cast<const Pack<Word, 4>*>(in), 4, 4).at[3];
    out[1] = load_scaled(reinterpret_cast<const Pack<Float16, 4>*>(in), 4, 2).at[3].bits;
    out[2] = load_scaled(zero<Pack<Word, 4>>(), in[0], 0).at[3];
    out[3] = load_scaled(zero<Pack<Float16, 4>>(), in[0], 0).at[3].bits;
  }
};

struct FloatFunctions {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    const auto a = static_cast<float>(in[0] % 31), b = static_cast<float>(in[1] % 31);
    const auto nan = bits_as<float>(in[2] | 0x7fc00000);
    out[0] = bits_as<Word>(reciprocal(static_cast<float>(1 << in[0] % 31)));
    out[1] = static_cast<Word>(larger(a, b));
    out[2] = std::isnan(larger(a, nan));
    out[3] = std::isnan(larger(nan, b));
  }
};

// Odd lanes fill with zeros. Each lane reads its neighbour's copy of each size.
struct Copies {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    const int lane = thread_index();
    Given* shared = shared_memory<Given>();
    copy_async<16>(&shared[lane][0], &in[0], lane % 2 == 0);
    commit_copies();
    copy_async<8>(&shared[lane][4], &in[4], lane % 2 == 0);
    copy_async<4>(&shared[lane][6], &in[6], lane % 2 == 0);
    commit_copies();
    wait_for_copies<1>();
    sync_warp();
    out[0] = shared[lane ^ 1][3];
    wait_for_copies<0>();
    sync_block();
    for (int i = 1; i < kTaken; ++i) out[i] = shared[lane ^ 1][3 + i];
  }
};

template <bool kTransposed>
struct LoadMatrices {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    Taken& row = shared_memory<Taken>()[thread_index() * 5 % kWarp];
    for (int i = 0; i < kTaken; ++i) row[i] = in[i];
    sync_warp();
    load_matrices<kTransposed>(out, row);
  }
};

template <class T>
struct Multiply {
  DILCONV_DEVICE static void apply(const Given& in, Taken& out) {
    const Fragment<Word, 4> a = {in[0], in[1], in[2], in[3]};
    const Fragment<Word, 2> b = {in[4], in[5]};
    Fragment<Accumulator<T>, 4> c;
    for (int i = 0; i < kTaken; ++i) c[i] = static_cast<Accumulator<T>>(in[6 + i] % 100);
    multiply_matrices<T>(c, a, b);
    for (int i = 0; i < kTaken; ++i) out[i] = static_cast<Word>(static_cast<int>(c[i]));
  }
};

// Fills fragments by the PTX manual's formulas, which number a lane's elements rather than words.
template <class T, class Encode>
void check_multiply(const char* name, Words given, Random& random, Encode encode) {
  constexpr int kPerWord = 4 / sizeof(T), kDepth = 8 * kPerWord;
  int a[16][kDepth], b[kDepth][8];
  for (int lane = 0; lane < kWarp; ++lane) {
    T elements[6 * kPerWord];
    for (int i = 0; i < 6 * kPerWord; ++i) {
      const int value = static_cast<int>(random.between(-128, 127));
      const int near = lane % 4 * kPerWord + i % kPerWord, far = near + kDepth / 2;
      if (i < 4 * kPerWord) {
        a[lane / 4 + (i % (2 * kPerWord) < kPerWord ? 0 : 8)][i < 2 * kPerWord ? near : far] =
            value;
      } else {
        b[i < 5 * kPerWord ? near : far][lane / 4] = value;
      }
      elements[i] = encode(static_cast<float>(value));
    }
    std::memcpy(&given[lane * kGiven], elements, sizeof elements);
  }
  expect<Multiply<T>>(name, given, [&](int lane, int i) {
    int sum = static_cast<int>(given[lane * kGiven + 6 + i] % 100);
    for (int k = 0; k < kDepth; ++k)
      sum += a[lane / 4 + (i < 2 ? 0 : 8)][k] * b[k][lane % 4 * 2 + (i & 1)];
    return static_cast<Word>(sum);
  });
}

void run_case(unsigned seed) {
  Random random(seed);
  Words given(kWarp * kGiven);
  for (Word& word : given) word = static_cast<Word>(random.between(0, 0xffffffff));
  const auto in = [&](int lane, int i) { return given[lane * kGiven + i]; };
  expect<Shuffle>("shuffle", given, [&](int lane, int i) { return in(in(lane, 4) % kWarp, i); });
  expect<Arithmetic>("arithmetic", given, [&](int lane, int i) {
    const Word dividend = in(lane, 0) >> 1, divisor = (in(lane, 1) >> (1 + in(lane, 2) % 31)) | 1;
    const double x = 1 + in(lane, 0) % 4096 * 0x1p-13;
    return std::array{dividend % divisor, dividend / divisor,
                      static_cast<Word>(std::uint64_t{in(lane, 0)} * in(lane, 1) >> 32),
                      bits_as<Word>(static_cast<float>(x * x) - 1)}[i];
  });
  expect<ScaledLoads>("load_scaled", given, [&](int lane, int i) {
    return std::array{in(lane, 2), in(lane, 3) & 0xffff, 0u, 0u}[i];
  });
  expect<PackedLoads>("packed load_scaled", given, [&](int lane, int i) {
    return std::array{in(lane, 7), in(lane, 3) >> 16, 0u, 0u}[i];
  });
  expect<FloatFunctions>("reciprocal and larger", given, [&](int lane, int i) {
    const Word a = in(lane, 0) % 31;
    return std::array{(127 - a) << 23, std::max(a, in(lane, 1) % 31), 1u, 1u}[i];
  });
  expect<Copies>("copy_async", given,
                 [&](int lane, int i) { return lane % 2 ? in(lane ^ 1, 3 + i) : 0; });
  expect<LoadMatrices<false>>("load_matrices", given,
                              [&](int lane, int i) { return in(8 * i + lane / 4, lane % 4); });
  expect<LoadMatrices<true>>("load_matrices transposed", given, [&](int lane, int i) {
    const auto cell = [&](int row) {
      return in(8 * i + row, lane / 8) >> lane / 4 % 2 * 16 & 0xffff;
    };
    return cell(lane % 4 * 2) | cell(lane % 4 * 2 + 1) << 16;
  });
  check_multiply<Float16>("multiply float16", given, random, to_float16);
  check_multiply<BFloat16>("multiply bfloat16", given, random, to_bfloat16);
  // The bits that TF32 lacks must be dropped, not rounded.
  check_multiply<float>("multiply tf32", given, random, [](float x) {
    return bits_as<float>(bits_as<Word>(x) | (x == 0 ? 0 : 0x1fff));
  });
  check_multiply<std::int8_t>("multiply int8", given, random,
                              [](float x) { return static_cast<std::int8_t>(x); });

  // From under float16's subnormals to past its range; short mantissas make ties.
  for (int lane = 0; lane < kWarp; ++lane) {
    const Word mantissa = in(lane, 1) & random.pick({0x807fffffu, 0x807ff000u, 0x807f8000u});
    given[lane * kGiven] = mantissa | static_cast<Word>(random.between(100, 145)) << 23;
  }
  expect<Conversions>("conversions", given, [&](int lane, int i) {
    const auto x = bits_as<float>(in(lane, 0));
    return std::array{to_bfloat16(x).bits * 0x10000u + to_float16(x).bits,
                      bits_as<Word>(to_float(to_bfloat16(x))),
                      bits_as<Word>(to_float(to_float16(x))),
                      static_cast<Word>(std::lrint(in(lane, 1) % 256 / 2.0 - 64))}[i];
  });
}

}  // namespace
}  // namespace dilconv::test

int main(int argc, char** argv) {
  return dilconv::test::run_cases(argc, argv, 20, dilconv::test::run_case);
}

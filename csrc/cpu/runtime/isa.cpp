#include "cpu/runtime/isa.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace dilconv::cpu {

#if defined(__x86_64__)

std::vector<Isa> available_isas() {
  std::vector<Isa> isas{Isa::generic};
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return isas;
  isas.push_back(Isa::avx2);
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
      __builtin_cpu_supports("avx512vl")) {
    isas.push_back(Isa::avx512);
  }
  return isas;
}

bool has_bfloat16_dot(Isa isa) {
  return isa == Isa::avx512 && __builtin_cpu_supports("avx512bf16");
}

bool has_int8_dot(Isa isa) { return isa == Isa::avx512 && __builtin_cpu_supports("avx512vnni"); }

bool halves_wide_vectors() { return __builtin_cpu_is("amdfam19h"); }

bool has_mesh() { return __builtin_cpu_is("intel") && __builtin_cpu_supports("avx512bw"); }

#elif defined(__aarch64__)

bool halves_wide_vectors() { return false; }

bool has_mesh() { return false; }

std::vector<Isa> available_isas() { return {Isa::generic, Isa::neon}; }

bool has_bfloat16_dot(Isa) { return false; }

bool has_int8_dot(Isa isa) {
#ifdef __linux__
  return isa == Isa::neon && (getauxval(AT_HWCAP) & HWCAP_ASIMDDP);
#else
  return isa == Isa::neon;  // Every Apple processor has it.
#endif
}

#else

std::vector<Isa> available_isas() { return {Isa::generic}; }
bool has_bfloat16_dot(Isa) { return false; }
bool has_int8_dot(Isa) { return false; }
bool halves_wide_vectors() { return false; }
bool has_mesh() { return false; }

#endif

}  // namespace dilconv::cpu

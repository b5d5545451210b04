// The process-wide switches behind `dilconv.options`.
#pragma once

#include <memory>
#include <optional>

#include "core/plan.h"

namespace dilconv::ops {

// In the order of the enum.
extern const std::vector<std::string> kIsaNames;

struct Options {
  std::optional<std::string> algorithm;
  bool winograd = true;
  bool vendor = true;
  std::optional<bool> autotune;
  Isa isa;

  // The dtypes that PyTorch multiplies on AMX tiles on this machine.
  std::vector<std::string> amx_dtypes;

  // The rest are for tests and benchmarks.
  std::optional<std::string> variant;  // of the forced algorithm
  std::optional<bool> strips;          // whether the engine runs chains in strips
  bool dot_products = true;
  Caches caches;
  bool libraries = true;      // false: as on a device that no native library serves
  bool vendor_first = false;  // route CPU tensors as CUDA ones are
  bool poison = false;        // fill results before a kernel writes them
  bool dry_run = false;       // report every variant's plan; run none, and allocate no elements

  // The defaults for this machine.
  Options();

  // Sets one of the five public fields from text in any letter case. Errors call it `shown`.
  // Throws std::invalid_argument.
  void parse(const std::string& field, std::string text, const std::string& shown);
  // Differs between any two sets of options that may plan differently.
  std::string fingerprint() const;
};

// With each field preset by DILCONV_<FIELD>.
Options options_from_environment();

struct CurrentOptions : Options {
  std::string key;  // the fingerprint
};

std::shared_ptr<const CurrentOptions> current_options();
void set_options(const Options& options);

}  // namespace dilconv::ops

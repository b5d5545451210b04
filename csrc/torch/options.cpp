#include "torch/options.h"

#include <cstdlib>
#include <sstream>

#include "core/validation/checks.h"
#include "cpu/runtime/caches.h"
#include "cpu/runtime/isa.h"
#include "engine/state_lock.h"

namespace dilconv::ops {
namespace {

template <class... Parts>
[[noreturn]] void reject(const Parts&... parts) {
  throw std::invalid_argument(sentence(parts...));
}

bool parse_truth(const std::string& text, const std::string& shown) {
  if (contains({"1", "true", "yes", "on"}, text)) return true;
  if (contains({"0", "false", "no", "off"}, text)) return false;
  reject(shown, " must be true or false, got ", quoted(text));
}

Isa parse_isa(const std::string& text, const std::string& shown) {
  const std::vector<Isa> present = cpu::available_isas();
  if (text == "none") return present.back();
  if (!contains(kIsaNames, text)) {
    reject(shown, " must be one of ", joined(kIsaNames, ", "), ", got ", quoted(text));
  }
  Names names;
  for (const Isa isa : present) {
    names.push_back(kIsaNames[static_cast<int>(isa)]);
    if (names.back() == text) return isa;
  }
  // A cap above the best present changes nothing.
  if (text == "avx512" && present.back() == Isa::avx2) return Isa::avx2;
  reject(shown, " is ", quoted(text), ", but this machine has only ", joined(names, ", "));
}

std::shared_ptr<const CurrentOptions> keyed(const Options& options) {
  return std::make_shared<CurrentOptions>(CurrentOptions{options, options.fingerprint()});
}

// Never destroyed, since other threads may still run ops while the process exits.
std::shared_ptr<const CurrentOptions>& current() {
  static auto* const options = new std::shared_ptr(keyed(options_from_environment()));
  return *options;
}

}  // namespace

const Names kIsaNames = {"generic", "avx2", "avx512", "neon"};

Options::Options() : isa(cpu::available_isas().back()), caches(cpu::machine_caches()) {}

void Options::parse(const std::string& field, std::string text, const std::string& shown) {
  text.erase(0, text.find_first_not_of(" \t\r\n"));
  text.erase(text.find_last_not_of(" \t\r\n") + 1);
  for (char& letter : text) letter = static_cast<char>(std::tolower(letter));
  const bool none = text == "none";
  if (field == "algorithm") algorithm = none ? std::nullopt : std::optional(text);
  if (field == "winograd") winograd = parse_truth(text, shown);
  if (field == "vendor") vendor = parse_truth(text, shown);
  if (field == "autotune") autotune = none ? std::nullopt : std::optional(parse_truth(text, shown));
  if (field == "isa") isa = parse_isa(text, shown);
}

std::string Options::fingerprint() const {
  std::ostringstream key;
  key << winograd << vendor << autotune.has_value() << autotune.value_or(false)
      << static_cast<int>(isa) << dot_products << libraries << vendor_first << dry_run
      << caches.level1 << ' ' << caches.level2 << ' ' << caches.level3 << ' ' << caches.level3_cores
      << joined(amx_dtypes, " ") << (algorithm ? "/" + *algorithm : "")
      << (variant ? "/" + *variant : "") << '\n';
  return key.str();
}

Options options_from_environment() {
  Options options;
  for (const std::string field : {"algorithm", "winograd", "vendor", "autotune", "isa"}) {
    std::string variable = "DILCONV_" + field;
    for (char& letter : variable) letter = static_cast<char>(std::toupper(letter));
    const char* preset = std::getenv(variable.c_str());
    if (preset && *preset) options.parse(field, preset, variable);
  }
  return options;
}

std::shared_ptr<const CurrentOptions> current_options() {
  const auto lock = engine::lock_state();
  return current();
}

void set_options(const Options& options) {
  auto next = keyed(options);
  const auto lock = engine::lock_state();
  current() = std::move(next);
}

}  // namespace dilconv::ops

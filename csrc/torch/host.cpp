#include "torch/host.h"

namespace dilconv::ops {
namespace {

std::atomic<Host*> installed = new Host;

}  // namespace

void Host::warn(const std::string& message) const {
  aoti_torch_warn(__func__, __FILE__, __LINE__, message.c_str());
}

Host& host() { return *installed; }

void set_host(Host* host) { installed = host; }

}  // namespace dilconv::ops

// The frames of one signal that a reader may still want.
#pragma once

#include <algorithm>
#include <cstring>

#include "cpu/stream/memory.h"

namespace dilconv::cpu::stream {

// Holds frames [oldest, end). A writer adds them in rows that divide the capacity.
class Ring {
 public:
  Ring(Index frame_bytes, Index capacity)
      : memory_(frame_bytes * capacity), frame_bytes_(frame_bytes), capacity_(capacity) {}

  Index oldest() const { return oldest_; }
  Index end() const { return end_; }
  Index room() const { return capacity_ - (end_ - oldest_); }
  Index bytes() const { return memory_.bytes(); }
  std::byte* data() { return memory_.data(); }

  std::byte* at(Index frame) { return data() + slot(frame) * frame_bytes_; }
  // How many frames from this one on lie in a row.
  Index unbroken(Index frame) const { return capacity_ - slot(frame); }
  void advance(Index frames) { end_ += frames; }

  // Drops the frames before `oldest`, ahead of `coming` new ones.
  void release(Index oldest, Index coming) {
    oldest_ = std::max(oldest_, oldest);
    if (oldest_ - origin_ >= capacity_) origin_ += capacity_;
    // A short history moves to the front, so that the same few cache lines serve every chunk.
    constexpr Index kShort = 32;
    const Index kept = end_ - oldest_;
    if (2 * kept <= oldest_ - origin_ && kept <= std::max(coming, kShort) &&
        end_ - origin_ <= capacity_) {
      if (kept > 0) std::memcpy(data(), at(oldest_), kept * frame_bytes_);
      origin_ = oldest_;
    }
  }

  struct Contents {
    Index oldest = 0, end = 0;
    std::vector<std::byte> frames;
  };

  void save(Contents& contents) const {
    contents.oldest = oldest_;
    contents.end = end_;
    const std::byte* const front = memory_.data();
    const std::byte* const first = front + slot(oldest_) * frame_bytes_;
    const Index straight = std::min(end_ - oldest_, unbroken(oldest_));
    contents.frames.assign(first, first + straight * frame_bytes_);
    contents.frames.insert(contents.frames.end(), front,
                           front + (end_ - oldest_ - straight) * frame_bytes_);
  }

  void restore(const Contents& contents) {
    origin_ = oldest_ = contents.oldest;
    end_ = contents.end;
    std::copy(contents.frames.begin(), contents.frames.end(), data());
  }

  void grow() {
    Contents contents;
    save(contents);
    *this = Ring(frame_bytes_, 2 * capacity_);
    restore(contents);
  }

 private:
  Index slot(Index frame) const {
    const Index distance = frame - origin_;
    return distance < capacity_ ? distance : distance - capacity_;
  }

  Memory memory_;
  Index frame_bytes_, capacity_;
  Index origin_ = 0;  // the frame that lies, or once lay, in the first slot
  Index oldest_ = 0, end_ = 0;
};

}  // namespace dilconv::cpu::stream

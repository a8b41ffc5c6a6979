// A tile is the work of one warp: two packets of four elements for each lane, laid out so that
// every load is coalesced. Which lane holds which element depends on the index alone, so an
// unaligned or strided view is summed in the same order as its aligned copy.
#pragma once

#include "core/half.h"
#include "core/partition.h"
#include "core/segment.h"
#include "cuda/platform.cuh"

namespace fgan::cuda {

inline constexpr int kWarp = 32, kPacket = 4, kPackets = 2;
inline constexpr int kPerLane = kPacket * kPackets, kTile = kWarp * kPerLane;

// How each dtype is stored, read and written.
template <class S>
struct Plain {
  using Stored = S;
  FGAN_INLINE static S decode(S x) { return x; }
  template <class T>
  FGAN_INLINE static S encode(T x) {
    return S(x);
  }
};

struct Bfloat16 {
  using Stored = uint16_t;
  FGAN_INLINE static float decode(Stored x) { return from_bfloat16<float>(x); }
  template <class T>
  FGAN_INLINE static Stored encode(T x) {
    return Stored(to_bfloat16(float(x)));
  }
};

struct Float16 {
  using Stored = uint16_t;
  FGAN_INLINE static float decode(Stored x) { return from_float16<float>(x); }
  template <class T>
  FGAN_INLINE static Stored encode(T x) {
    return Stored(to_float16(float(x)));
  }
};

template <class Visitor>
__device__ __forceinline__ void visit(Dtype dtype, Visitor visitor) {
  switch (dtype) {
    case Dtype::kFloat32: return visitor(Plain<float>{});
    case Dtype::kBfloat16: return visitor(Bfloat16{});
    case Dtype::kFloat16: return visitor(Float16{});
    case Dtype::kFloat64: return visitor(Plain<double>{});
    case Dtype::kBool: return visitor(Plain<uint8_t>{});
  }
}

template <class Stored>
struct alignas(sizeof(Stored) * kPacket < 16 ? sizeof(Stored) * kPacket : 16) Packet {
  Stored element[kPacket];
};

template <class Stored>
__device__ __forceinline__ bool holds_packets(const Stored* data) {
  return reinterpret_cast<uintptr_t>(data) % alignof(Packet<Stored>) == 0;
}

// Out of line: its 64-bit divisions would otherwise be copied for every element.
inline __device__ __noinline__ Position position_of(const Segment& segment, const Operand& operand,
                                                    int64_t index) {
  return locate(segment, operand, index);
}

template <class T>
__device__ __forceinline__ T read(const Operand& operand, int64_t offset) {
  T x = 0;
  visit(operand.dtype, [&]<class Codec>(Codec) {
    x = T(Codec::decode(static_cast<const typename Codec::Stored*>(operand.data)[offset]));
  });
  return x;
}

// One lane's share of a tile.
struct Lane {
  const Segment& segment;
  int64_t first;  // the index of its first element
  int remaining;  // elements from there to the end of the segment, at most kTile

  __device__ __forceinline__ Lane(const Segment& of, int64_t tile)
      : segment(of), first(tile * kTile + int(threadIdx.x % kWarp) * kPacket) {
    remaining = int(segment.size - first < kTile ? segment.size - first : kTile);
  }

  __device__ __forceinline__ static constexpr int step(int slot) {
    return slot / kPacket * kWarp * kPacket + slot % kPacket;
  }
  __device__ __forceinline__ bool holds(int slot) const { return step(slot) < remaining; }
  __device__ __forceinline__ bool full() const { return holds(kPerLane - 1); }

  // Slots past the end are zero. `ahead` is the distance to the warp's next tile, which is
  // fetched into the L2 cache while this one is computed.
  template <class T>
  __device__ __forceinline__ void load(const Operand& operand, int64_t ahead,
                                       T (&x)[kPerLane]) const {
    bool done = false;
    if (operand.access == Access::kDense && full()) {
      visit(operand.dtype, [&]<class Codec>(Codec) {
        using Stored = typename Codec::Stored;
        const Stored* data = static_cast<const Stored*>(operand.data) + first;
        if (!holds_packets(data)) return;
        Packet<Stored> packets[kPackets];
        FGAN_UNROLL(kPackets)
        for (int p = 0; p < kPackets; ++p) {
          packets[p] = *reinterpret_cast<const Packet<Stored>*>(data + step(p * kPacket));
        }
        if (first + ahead + kTile <= segment.size) {
          FGAN_UNROLL(kPackets)
          for (int p = 0; p < kPackets; ++p) prefetch(data + ahead + step(p * kPacket));
        }
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) {
          x[i] = T(Codec::decode(packets[i / kPacket].element[i % kPacket]));
        }
        done = true;
      });
    }
    if (!done) gather(operand, x);
  }

  template <class T>
  __device__ __forceinline__ void store(const T (&y)[kPerLane]) const {
    visit(segment.out_dtype, [&]<class Codec>(Codec) {
      using Stored = typename Codec::Stored;
      if constexpr (sizeof(Stored) > 1 && sizeof(Stored) <= sizeof(T)) {
        Stored* data = static_cast<Stored*>(segment.out) + first;
        Packet<Stored> packets[kPackets];
        FGAN_UNROLL(kPerLane)
        for (int i = 0; i < kPerLane; ++i) {
          packets[i / kPacket].element[i % kPacket] = Codec::encode(y[i]);
        }
        if (full() && holds_packets(data)) {
          FGAN_UNROLL(kPackets)
          for (int p = 0; p < kPackets; ++p) {
            *reinterpret_cast<Packet<Stored>*>(data + step(p * kPacket)) = packets[p];
          }
        } else {
          FGAN_UNROLL(kPerLane)
          for (int i = 0; i < kPerLane; ++i) {
            if (holds(i)) data[step(i)] = packets[i / kPacket].element[i % kPacket];
          }
        }
      }
    });
  }

 private:
  template <class T>
  __device__ __forceinline__ void gather(const Operand& operand, T (&x)[kPerLane]) const {
    FGAN_UNROLL(kPackets)
    for (int p = 0; p < kPerLane; p += kPacket) {
      int64_t offsets[kPacket];
      Position position{0, 0};
      FGAN_UNROLL(kPacket)
      for (int i = 0; i < kPacket; ++i) {
        if (position.run == 0 && holds(p + i)) {
          position = position_of(segment, operand, first + step(p + i));
        }
        offsets[i] = position.offset;
        position = {position.offset + operand.strides[0], position.run - 1};
      }
      visit(operand.dtype, [&]<class Codec>(Codec) {
        const auto* data = static_cast<const typename Codec::Stored*>(operand.data);
        FGAN_UNROLL(kPacket)
        for (int i = 0; i < kPacket; ++i) {
          x[p + i] = holds(p + i) ? T(Codec::decode(data[offsets[i]])) : T(0);
        }
      });
    }
  }
};

}  // namespace fgan::cuda

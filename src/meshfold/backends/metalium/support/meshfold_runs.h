// Transfers that the NoC cannot do alone: parts of tiles, rows, strides, lookups, conversions and sums into memory.
//
// The NoC copies bytes between two addresses that are equally far past a multiple of its alignment. A piece of a run
// goes straight there if it can. Any other passes through the mover's staging buffer, where the processor picks it.
#pragma once
#include "meshfold_dataflow.h"
#include "meshfold_numbers.h"

namespace meshfold {

enum class Format { TILES, ROWS };

// One mover's slot of the staging buffer.
struct Staging {
    struct Landing {
        uint32_t from, to;
        int32_t count, step;
    };
    static constexpr uint32_t BYTES = 8192, LANDINGS = 128, PATTERN_BYTES = 512, LINE_BYTES = 64, LINES = 16;

    uint8_t bytes[BYTES];
    Landing landings[LANDINGS];
    uint64_t pattern[PATTERN_BYTES / 8];
    uint8_t lines[LINES][LINE_BYTES];
    uint64_t line_sources[LINES];
    uint32_t report[4];

    static Staging& at(uint32_t address) {
        auto& staging = *reinterpret_cast<Staging*>(address);
        for (uint64_t& source : staging.line_sources) source = ~uint64_t(0);
        for (uint64_t& word : staging.pattern) word = 0;
        settle(address_of(&staging.pattern[PATTERN_BYTES / 8 - 1]) + 4);
        return staging;
    }

    static uint32_t address_of(const volatile void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

    __attribute__((noinline)) void set_pattern(uint64_t word) {
        if (pattern[0] == word) return;
        noc_async_read_barrier();  // The last one may still be in use.
        for (uint64_t& each : pattern) each = word;
        settle(address_of(&pattern[PATTERN_BYTES / 8 - 1]) + 4);
    }

    void start_filling(uint32_t address, uint32_t size) {
        for (uint32_t done = 0; done < size; done += PATTERN_BYTES) {
            noc_async_read(get_noc_addr(address_of(pattern)), address + done, least(size - done, PATTERN_BYTES));
        }
    }

    // Lanes that are masked off. Later reads overwrite some, so this waits.
    __attribute__((noinline)) void fill(uint32_t address, uint32_t size, uint64_t word) {
        set_pattern(word);
        start_filling(address, size);
        noc_async_read_barrier();
    }

    // Tells the host of an access that was skipped. `arguments` is where its record's address is, then the launch's number.
    __attribute__((noinline)) void complain(uint32_t arguments, uint32_t complaint) {
        report[0] = complaint + 1;
        report[1] = get_common_arg_val<uint32_t>(arguments + 1);
        settle(address_of(&report[1]));
        const uint64_t record = get_noc_addr_from_bank_id<true>(0, get_common_arg_val<uint32_t>(arguments));
        noc_async_write(address_of(report), record, 8);
        noc_async_write_barrier();
    }
};
static_assert(sizeof(Staging) <= 12288);  // What the plan gives each mover.

// A tensor of `size` elements, as matrices of so many rows and columns.
template <typename Type, Format LYING, typename Accessor>
struct Stored {
    using Element = Type;
    static constexpr Format FORMAT = LYING;

    // A row, by its first page and its place within a tile, and a column of it.
    struct Place {
        uint32_t page;
        int32_t lane, column;
    };

    Accessor pages;
    uint32_t alignment, rows, columns, size;

    Place locate(uint32_t offset) const {
        const uint32_t line = offset / columns;
        const int32_t column = offset - line * columns;
        if constexpr (FORMAT == Format::ROWS) return {line, 0, column};
        const uint32_t matrix = line / rows, row = line - matrix * rows;
        const uint32_t tile_row = matrix * ((rows + EDGE - 1) / EDGE) + row / EDGE;
        return {tile_row * ((columns + EDGE - 1) / EDGE), row_in_tile(row), column};
    }

    uint64_t page_of(Place at) const { return pages.get_noc_addr(at.page + (FORMAT == Format::TILES ? at.column / EDGE : 0)); }
    int32_t lane_of(Place at) const { return FORMAT == Format::TILES ? at.lane + column_in_tile(at.column) : at.column; }
    uint64_t address_of(Place at) const { return page_of(at) + lane_of(at) * sizeof(typename Element::Bits); }

    // How many elements, `step` apart from this one on, lie in one contiguous stretch of memory.
    int32_t room(Place at, int32_t step) const {
        const int32_t first = FORMAT == Format::TILES ? at.column & -FACE : 0;
        const int32_t last = least(FORMAT == Format::TILES ? first + FACE : columns, columns) - 1;
        if (step == 1) return last - at.column + 1;
        return step > 0 ? (last - at.column) / step + 1 : step < 0 ? (at.column - first) / -step + 1 : INT32_MAX;
    }

    // An element of a table. Neighbours are often next, so each table keeps the line that it last read.
    __attribute__((noinline)) int64_t look_up(uint32_t offset, Staging& staging, uint32_t line) const {
        const uint64_t source = address_of(locate(offset)), start = source & ~uint64_t(alignment - 1);
        if (staging.line_sources[line] != start) {
            staging.line_sources[line] = start;
            noc_async_read(start, Staging::address_of(staging.lines[line]), alignment);
            noc_async_read_barrier();
        }
        using Bits = typename Element::Bits;
        return Element::decode(*reinterpret_cast<volatile Bits*>(staging.lines[line] + uint32_t(source - start)));
    }
};

template <typename Element, Format FORMAT, typename Layout, typename Accessor>
auto stored(Layout, const Accessor& pages, uint32_t rows, uint32_t columns, uint32_t size) {
    const uint32_t alignment = Layout::is_dram ? NOC_DRAM_READ_ALIGNMENT_BYTES : NOC_L1_READ_ALIGNMENT_BYTES;
    return Stored<Element, FORMAT, Accessor>{pages, alignment, rows, columns, size};
}

// Moves pieces, which are evenly spaced elements at one end and adjacent lanes of L1 at the other.
template <typename Element, typename Lane>
class Pieces {
public:
    using ElementBits = typename Element::Bits;
    using LaneBits = typename Lane::Bits;
    static constexpr int32_t MOST_BYTES = 4096;

    Pieces(Staging& staging, uint32_t alignment) : staging(staging), alignment(alignment) {}

    void read(uint64_t source, int32_t step, uint32_t target, int32_t count) {
        if (IS_SAME && step == 1 && (uint32_t(source) - target) % alignment == 0) {
            noc_async_read(source, target, count * ELEMENT_BYTES);
            return;
        }
        const int32_t reach = (count - 1) * step * ELEMENT_BYTES;
        const uint32_t before = most(-reach, 0) + ((uint32_t(source) + least(reach, 0)) & (alignment - 1));
        const uint32_t size = before + most(reach, 0) + ELEMENT_BYTES;
        if (used + size > Staging::BYTES || listed == Staging::LANDINGS) land();
        const uint32_t start = take(size);
        noc_async_read(source - before, start, size);
        staging.landings[listed++] = {start + before, target, count, step};
    }

    // Waits for the pieces that are staged, and puts their elements in their lanes.
    __attribute__((noinline)) void land() {
        if (!listed) return;
        noc_async_read_barrier();
        for (uint32_t each = 0; each < listed; ++each) {
            const auto [from, to, count, step] = staging.landings[each];
            copy<Element, Lane>(from, step, to, count);
        }
        settle(Staging::address_of(staging.report));
        used = listed = 0;
    }

    void write(uint32_t source, uint64_t target, int32_t count) {
        const uint32_t skew = uint32_t(target) % NOC_DRAM_WRITE_ALIGNMENT_BYTES;
        if (!IS_SAME || source % NOC_DRAM_WRITE_ALIGNMENT_BYTES != skew) {
            if (used + skew + count * ELEMENT_BYTES > Staging::BYTES) {
                noc_async_writes_flushed();
                used = 0;
            }
            const uint32_t staged = take(skew + count * ELEMENT_BYTES) + skew;
            copy<Lane, Element>(source, 1, staged, count);
            source = staged;
            settle(source);
        }
        noc_async_write(source, target, count * ELEMENT_BYTES);
    }

    // No other core touches these elements meanwhile: the plan has them take turns.
    template <auto COMBINE>
    void combine(uint32_t source, uint64_t target, int32_t count) {
        const uint32_t before = uint32_t(target) % alignment, start = Staging::address_of(staging.bytes);
        noc_async_read(target - before, start, before + count * ELEMENT_BYTES);
        noc_async_read_barrier();
        const auto elements = reinterpret_cast<volatile ElementBits*>(start + before);
        const auto lanes = reinterpret_cast<volatile LaneBits*>(source);
        for (int32_t each = 0; each < count; ++each) {
            const auto known = converted<typename Lane::Value>(Element::decode(elements[each]));
            elements[each] = narrowed<Element>(COMBINE(known, Lane::decode(lanes[each])));
        }
        settle(start + before);
        noc_async_write(start + before, target, count * ELEMENT_BYTES);
        noc_async_write_barrier();
    }

    // Whether an integer of 64 bits was too large for its tensor, which has 32.
    bool has_overflowed = false;

private:
    static constexpr bool IS_SAME = std::is_same_v<Element, Lane>;
    static constexpr int32_t ELEMENT_BYTES = sizeof(ElementBits);

    uint32_t take(uint32_t size) {
        const uint32_t start = Staging::address_of(staging.bytes) + used;
        used += (size + alignment - 1) & -alignment;
        return start;
    }

    template <typename To, typename Value>
    typename To::Bits narrowed(Value value) {
        const auto held = converted<typename To::Value>(value);
        if constexpr (std::is_same_v<Value, int64_t>) has_overflowed |= held != value;
        return To::encode(held);
    }

    template <typename From, typename To>
    void copy(uint32_t from, int32_t step, uint32_t to, int32_t count) {
        if (IS_SAME && step == 1 && (from | to | count * ELEMENT_BYTES) % 4 == 0) {
            for (const uint32_t end = to + count * ELEMENT_BYTES; to < end; from += 4, to += 4) {
                *reinterpret_cast<volatile uint32_t*>(to) = *reinterpret_cast<volatile uint32_t*>(from);
            }
            return;
        }
        auto source = reinterpret_cast<volatile typename From::Bits*>(from);
        auto target = reinterpret_cast<volatile typename To::Bits*>(to);
        for (const auto end = target + count; target < end; ++target, source += step) {
            if constexpr (IS_SAME) {
                *target = *source;
            } else {
                *target = narrowed<To>(From::decode(*source));
            }
        }
    }

    Staging& staging;
    const uint32_t alignment;
    uint32_t used = 0, listed = 0;
};

// Where a run starts in a slot: the first tile of its row of tiles, its row within those, and its lane.
// In a slot of rows, `start` is the row itself.
struct InSlot {
    uint32_t start;
    int32_t row, lane;
};

// One transfer between a tensor and a slot. Block floats move 16 lanes at a time, with the exponent that they share.
template <typename Tensor, typename Lane, Format SLOT>
class Runs {
    using Element = typename Tensor::Element;
    using Place = typename Tensor::Place;
    static constexpr bool IS_GROUPED = IS_BLOCK_FLOAT<Element>;
    using Mover = std::conditional_t<IS_GROUPED, Pieces<U8Type, U8Type>, Pieces<Element, Lane>>;
    static constexpr int32_t ELEMENT_BYTES = sizeof(typename Mover::ElementBits), SPARSEST_BYTES = 64;
    static constexpr int32_t MOST_ADJACENT = Mover::MOST_BYTES / ELEMENT_BYTES;

public:
    Runs(const Tensor& tensor, Staging& staging) : pieces(staging, tensor.alignment), tensor(tensor) {}

    __attribute__((noinline)) void read(InSlot to, int32_t count, int32_t offset, int32_t step) {
        const int32_t spacing = most(step, -step) * ELEMENT_BYTES;
        const int32_t longest = spacing > SPARSEST_BYTES  ? 1
                                : spacing > ELEMENT_BYTES ? Mover::MOST_BYTES / spacing
                                                          : MOST_ADJACENT;
        each_piece(to, count, offset, step, longest, [&](uint64_t far, uint32_t near, int32_t lanes) {
            pieces.read(far, step, near, lanes);
        });
    }

    __attribute__((noinline)) void write(InSlot from, int32_t count, int32_t offset, int32_t step) {
        each_piece(from, count, offset, step, step == 1 ? MOST_ADJACENT : 1, [&](uint64_t far, uint32_t near, int32_t lanes) {
            pieces.write(near, far, lanes);
        });
    }

    template <auto COMBINE>
    __attribute__((noinline)) void combine(InSlot from, int32_t count, int32_t offset, int32_t step) {
        each_piece(from, count, offset, step, step == 1 ? MOST_ADJACENT : 1, [&](uint64_t far, uint32_t near, int32_t lanes) {
            pieces.template combine<COMBINE>(near, far, lanes);
        });
    }

    // Spreads the elements that have landed at a run's start over its `count` lanes, TIMES lanes each. The first has
    // `skipped` of its lanes before the run. It goes backward, so that none is overwritten before it is read.
    template <int32_t TIMES>
    __attribute__((noinline)) void repeat(InSlot run, int32_t count, int32_t skipped) {
        using Bits = typename Lane::Bits;
        const bool by_words = sizeof(Bits) == 2 && TIMES % 2 == 0 && (run.lane | count | skipped) % 2 == 0;
        for (int32_t element = (skipped + count - 1) / TIMES; count > 0; --element) {
            const Bits bits = *reinterpret_cast<volatile Bits*>(address_in(run, element));
            const int32_t first = most(element * TIMES - skipped, 0);
            if (by_words) {
                while (count > first) *reinterpret_cast<volatile uint32_t*>(address_in(run, count -= 2)) = uint32_t(bits) * 0x10001;
            } else {
                while (count > first) *reinterpret_cast<volatile Bits*>(address_in(run, --count)) = bits;
            }
        }
        settle(address_in(run, 0));
    }

    Mover pieces;

private:
    static uint32_t address_in(InSlot run, int32_t lane) {
        lane += run.lane;
        if constexpr (SLOT == Format::ROWS) return run.start + lane * sizeof(typename Lane::Bits);
        const uint32_t tile = run.start + uint32_t(lane) / EDGE * tile_bytes<Lane>();
        return tile + (row_in_tile(run.row) + column_in_tile(lane)) * sizeof(typename Lane::Bits);
    }

    template <typename Move>
    FORCE_INLINE void each_piece(InSlot near, int32_t count, int32_t offset, int32_t step, int32_t longest, Move move) {
        Place far = tensor.locate(offset);
        while (true) {
            int32_t lanes = least(least(count, longest), tensor.room(far, step));
            if constexpr (SLOT == Format::ROWS) {
                move(tensor.address_of(far), near.start + near.lane * sizeof(typename Lane::Bits), lanes);
            } else {
                lanes = least(lanes, FACE - (near.lane & (FACE - 1)));
                const uint32_t tile = near.start + uint32_t(near.lane) / EDGE * tile_bytes<Lane>();
                const uint32_t lane = row_in_tile(near.row) + column_in_tile(near.lane);
                if constexpr (IS_GROUPED) {
                    const uint64_t page = tensor.page_of(far);
                    const uint32_t far_lane = tensor.lane_of(far);
                    move(page + far_lane / FACE, tile + lane / FACE, 1);
                    const auto magnitudes = [](uint32_t first) { return Lane::EXPONENTS + first * Lane::BITS / 8; };
                    move(page + magnitudes(far_lane), tile + magnitudes(lane), FACE * Lane::BITS / 8);
                } else {
                    move(tensor.address_of(far), tile + lane * sizeof(typename Lane::Bits), lanes);
                }
            }
            if ((count -= lanes) == 0) return;
            near.lane += lanes;
            offset += lanes * step;
            far.column += lanes * step;
            if (uint32_t(far.column) >= tensor.columns) far = tensor.locate(offset);
        }
    }

    const Tensor& tensor;
};

template <typename Lane, Format SLOT, typename Tensor>
auto runs_of(const Tensor& tensor, Staging& staging) { return Runs<Tensor, Lane, SLOT>(tensor, staging); }

// Aligned runs of `count` elements, in so many `rows` of a slot. They are PITCH apart in the tensor, and WIDTH there.
template <typename Tensor, int32_t PITCH, int32_t WIDTH>
struct Bands {
    static constexpr int32_t BYTES = sizeof(typename Tensor::Element::Bits);
    const Tensor& tensor;

    __attribute__((noinline)) void read(uint32_t start, int32_t rows, int32_t count, int32_t offset) const {
        each_piece(start, rows, count, offset, [](uint64_t far, uint32_t near, uint32_t size) { noc_async_read(far, near, size); });
    }

    __attribute__((noinline)) void write(uint32_t start, int32_t rows, int32_t count, int32_t offset) const {
        each_piece(start, rows, count, offset, [](uint64_t far, uint32_t near, uint32_t size) { noc_async_write(near, far, size); });
    }

    void fill(uint32_t start, int32_t rows, int32_t count, Staging& staging) const {
        for (; rows > 0; --rows, start += WIDTH * BYTES) staging.start_filling(start, count * BYTES);
    }

    template <typename Move>
    FORCE_INLINE void each_piece(uint32_t near, int32_t rows, int32_t count, int32_t offset, Move move) const {
        if (PITCH == WIDTH && count == WIDTH && rows > 0) {  // The rows are adjacent at both ends.
            count *= rows;
            rows = 1;
        }
        for (int32_t done = 0; rows > 0;) {
            const auto place = tensor.locate(offset + done);
            const int32_t room = tensor.room(place, 1);
            uint64_t far = tensor.address_of(place);
            if (done || room < count) {  // This run goes on in another page.
                const int32_t lanes = least(room, count - done);
                move(far, near + done * BYTES, lanes * BYTES);
                done += lanes;
                if (done == count) {
                    done = 0;
                    --rows;
                    near += WIDTH * BYTES;
                    offset += PITCH;
                }
                continue;
            }
            const int32_t in_page = least(rows, (room - count) / PITCH + 1);
            for (int32_t row = 0; row < in_page; ++row, far += PITCH * BYTES, near += WIDTH * BYTES) move(far, near, count * BYTES);
            rows -= in_page;
            offset += in_page * PITCH;
        }
    }
};

template <int32_t PITCH, int32_t WIDTH, typename Tensor>
auto bands_of(const Tensor& tensor) { return Bands<Tensor, PITCH, WIDTH>{tensor}; }

}  // namespace meshfold

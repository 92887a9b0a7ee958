// What the policy decides, row by row. test_policy.py compiles this.
#include "pool/policy.hpp"

namespace rmm_ext::policy {

constexpr std::size_t GiB = 1024 * MiB, granule = 2 * MiB;

using enum Repetition;

constexpr Load holding(std::size_t held, Repetition repetition = novel,
                       std::size_t small_pages = GiB) {
  return {4 * GiB, 8 * GiB, held, small_pages, repetition};
}

static_assert(repetition(false, 0, 0) == novel && repetition(false, 48, 40) == novel);
static_assert(repetition(true, 1, 1) == recurring && repetition(false, 49, 0) == recurring);
static_assert(repetition(true, 64, 56) == recurring && repetition(false, 63, 57) == steady);

static_assert(drifts(0, {301, 5 * GiB, 100, GiB}) && !drifts(49, {301, 5 * GiB, 100, GiB}));
static_assert(!drifts(0, {300, 5 * GiB, 100, GiB}) && !drifts(0, {301, 4 * GiB, 100, GiB}));
static_assert(drifts(0, {70'000, 5 * GiB, 1'000'000, GiB}));

static_assert(page_bytes(0, 80 * GiB, granule) == 16 * MiB);
static_assert(page_bytes(40 * GiB, 80 * GiB, granule) == 20 * MiB);
static_assert(page_bytes(4 * GiB, 8 * GiB, granule) == 4 * MiB);
static_assert(page_bytes(0, 64 * MiB, granule) == granule);

static_assert(regrown_page_bytes(1, GiB, steady) == 0);
static_assert(regrown_page_bytes(2, GiB, novel) == 20 * MiB);
static_assert(regrown_page_bytes(2, GiB, recurring) == 128 * MiB);
static_assert(regrown_page_bytes(2, 64 * MiB, recurring) == 16 * MiB);

static_assert(least_growth(0, 16 * MiB, granule) == 0);
static_assert(least_growth(768 * MiB, 16 * MiB, granule) == 8 * MiB);
static_assert(least_growth(64 * GiB, 20 * MiB, granule) == 20 * MiB);

static_assert(slack({0, GiB, GiB, 0, novel, 64 * GiB}) == 2 * MiB);
static_assert(slack({0, GiB, GiB, 0, novel, 72 * GiB}) == 34 * MiB);
static_assert(slack({0, GiB, GiB, 0, novel, 999 * GiB}) == 66 * MiB);
static_assert(prefers_to_grow(holding(7 * GiB), large, GiB + 16 * MiB));
static_assert(!prefers_to_grow(holding(7 * GiB, recurring), large, GiB + 18 * MiB));
static_assert(prefers_to_grow(holding(9 * GiB, steady), large, GiB));
static_assert(prefers_to_grow(holding(8 * GiB + 128 * MiB), small, 512));
static_assert(!prefers_to_grow(holding(8 * GiB + 130 * MiB), small, 512));
static_assert(prefers_to_grow(holding(9 * GiB, novel, 64 * MiB), small, 512));

static_assert(grows_separately(2 * MiB, 16 * MiB, 1) && !grows_separately(2 * MiB, 16 * MiB, 2));
static_assert(!grows_separately(3 * MiB, 16 * MiB, 0) && !grows_separately(10 * MiB, GiB, 0));

static_assert(gives_up_all(9, GiB, 16 * GiB));
static_assert(!gives_up_all(8, GiB, GiB) && !gives_up_all(100, GiB, 17 * GiB));
static_assert(lane_keeps(holding(8 * GiB, recurring), GiB, 0, GiB));
static_assert(!lane_keeps(holding(8 * GiB, novel), GiB, 0, GiB));
static_assert(!lane_keeps(holding(8 * GiB, recurring), 2 * GiB, 0, 2 * GiB));
static_assert(!lane_keeps(holding(8 * GiB, recurring), GiB, 0, GiB / 2));

static_assert(worth_moving(novel, 2 * MiB, 64 * MiB) && !worth_moving(novel, 2 * MiB, 62 * MiB));
static_assert(worth_moving(novel, 90 * MiB, 30 * MiB) && !worth_moving(novel, 92 * MiB, 30 * MiB));
static_assert(worth_moving(recurring, GiB, granule));
static_assert(needs_room_to_roll(holding(9 * GiB), 130 * MiB));
static_assert(!needs_room_to_roll(holding(9 * GiB), 128 * MiB));
static_assert(recycles_addresses(17 * GiB, holding(8 * GiB)));
static_assert(!recycles_addresses(17 * GiB, holding(8 * GiB, steady)));

static_assert(always_stitches({7 * GiB, 8 * GiB, 8 * GiB, 0, novel}, GiB, GiB / 4));
static_assert(!always_stitches({7 * GiB, 8 * GiB, 8 * GiB, 0, novel}, GiB, GiB / 5));
static_assert(!always_stitches({7 * GiB, 8 * GiB, 8 * GiB, 0, novel}, 2 * GiB, GiB));
static_assert(!always_stitches({6 * GiB, 8 * GiB, 8 * GiB, 0, novel}, GiB, GiB));
static_assert(too_many_stitches(holding(GiB), 2, 9 * GiB));
static_assert(!too_many_stitches(holding(GiB, recurring), 4096, 128 * GiB));
static_assert(too_many_stitches(holding(GiB, recurring), 4097, GiB));

}  // namespace rmm_ext::policy

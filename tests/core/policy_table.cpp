// What the policy decides, row by row. test_policy.py compiles this.
#include "pool/policy.hpp"

namespace rmm_ext::policy {

constexpr std::size_t GiB = 1024 * MiB, card = 96 * GiB;

constexpr Load at_peak(std::size_t held) {
  return {.peak_live = held, .held = held, .peak_held = held};
}
constexpr Load trimmed(std::size_t held, bool repeats) {
  return {.peak_live = 16 * GiB, .held = held, .peak_held = 16 * GiB, .repeats = repeats};
}
constexpr Load without(Rule rule, Load load) {
  load.rules_off = Rules(1ull << rule);
  return load;
}

static_assert(rule_names.size() == hand_over + 1 && rule_names.size() <= 12);

static_assert(page_bytes(at_peak(0), GiB, card) == usual_page);
static_assert(page_bytes(at_peak(5 * GiB), GiB, card) == 96 * MiB);
static_assert(page_bytes(at_peak(5 * GiB), 30 * MiB, card) == 30 * MiB);
static_assert(page_bytes(at_peak(47 * GiB), GiB, card) == 64 * MiB);
static_assert(page_bytes(at_peak(64 * GiB), GiB, card) == usual_page);
static_assert(page_bytes(without(large_pages, at_peak(5 * GiB)), GiB, card) == usual_page);
static_assert(page_bytes(at_peak(0), MiB, 1200 * MiB) == 4 * MiB);
static_assert(page_bytes(without(fine_pages, at_peak(0)), MiB, 1200 * MiB) == usual_page);
static_assert(page_bytes(trimmed(GiB, true), GiB, card) == GiB / 2);
static_assert(page_bytes(trimmed(GiB, false), GiB, card) == 192 * MiB);
static_assert(page_bytes(trimmed(GiB, true), GiB, 16 * GiB) == usual_page);
static_assert(page_bytes({.holds_state = true}, GiB, card) == GiB);
static_assert(page_bytes({.holds_state = true}, 9 * GiB, card) == card / 64);

static_assert(ends_in_a_small_page(65 * MiB, 11 * MiB, 66 * MiB));
static_assert(!ends_in_a_small_page(64 * MiB, 11 * MiB, 64 * MiB));
static_assert(!ends_in_a_small_page(65 * MiB, 65 * MiB, 66 * MiB));
static_assert(!ends_in_a_small_page(65 * MiB, 11 * MiB, usual_page));

static_assert(fewest_bytes_to_grow(at_peak(0), GiB, 2 * MiB) == 0);
static_assert(fewest_bytes_to_grow(at_peak(384 * MiB), GiB, 2 * MiB) == 8 * MiB);
static_assert(fewest_bytes_to_grow(at_peak(64 * GiB), GiB, 2 * MiB) == usual_page);
static_assert(fewest_bytes_to_grow(at_peak(64 * GiB), 11 * MiB, 10 * MiB) == 0);
static_assert(fewest_bytes_to_grow(trimmed(4 * GiB, true), GiB, 2 * MiB) == GiB);
static_assert(fewest_bytes_to_grow(trimmed(15 * GiB, true), GiB, 2 * MiB) == GiB / 2);

constexpr Load remapped(std::size_t remaps, bool repeats = false, bool has_borrowed = false) {
  Load load = at_peak(8 * GiB);
  load.remaps = remaps;
  load.repeats = repeats;
  load.has_borrowed = has_borrowed;
  return load;
}
static_assert(grows_before_remapping(remapped(0), GiB, 16 * MiB));
static_assert(!grows_before_remapping(remapped(0), GiB, 18 * MiB));
static_assert(grows_before_remapping(remapped(100), GiB, 400 * MiB));
static_assert(!grows_before_remapping(remapped(100, true), GiB, 400 * MiB));
static_assert(!grows_before_remapping(without(earned_slack, remapped(100)), GiB, 400 * MiB));
static_assert(grows_before_remapping(remapped(0), 100 * MiB, 100 * MiB));
static_assert(!grows_before_remapping(remapped(0), 200 * MiB, 100 * MiB));
static_assert(grows_before_remapping(remapped(0, true, true), GiB, GiB));
static_assert(!grows_before_remapping(remapped(0, true, false), GiB, GiB));
static_assert(lends(remapped(0, true, false), GiB) && !lends(remapped(0, true, true), 7 * GiB));
static_assert(lends(remapped(0, true, true), 8 * GiB));

static_assert(is_worth_remapping({}, 64 * MiB) && !is_worth_remapping({}, 62 * MiB));

static_assert(grows_for_small_blocks({.peak_live = 8 * GiB, .held = 9 * GiB}));
static_assert(grows_for_small_blocks({.peak_live = 8 * GiB, .held = 8 * GiB, .small_pages = GiB}));
static_assert(!grows_for_small_blocks({.peak_live = 8 * GiB, .held = 9 * GiB, .small_pages = GiB}));

static_assert(grows_separately({}, 2 * MiB, 16 * MiB, 1));
static_assert(!grows_separately({}, 2 * MiB, 16 * MiB, 2));
static_assert(!grows_separately({}, 3 * MiB, 16 * MiB, 0));
static_assert(!grows_separately({}, 10 * MiB, GiB, 0));

static_assert(gives_up_all({}, 9, GiB, 16 * GiB));
static_assert(!gives_up_all({}, 8, GiB, GiB) && !gives_up_all({}, 100, GiB, 17 * GiB));

}  // namespace rmm_ext::policy

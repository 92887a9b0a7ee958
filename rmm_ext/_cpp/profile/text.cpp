// An explanation as a table.
#include <ranges>

#include "profile/explanation.hpp"

namespace rmm_ext {
namespace {

constexpr std::size_t callers_shown = 4, model_frames_shown = 3, regions_shown = 10;

// A file's name must not steer the terminal, or forge a row.
std::string printable(std::string text) {
  const auto byte = [&](std::size_t index) { return static_cast<unsigned char>(text[index]); };
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (byte(at) == 0xc2 && byte(at + 1) < 0xa0) text.replace(at, 2, "?");
    if (byte(at) < 0x20 || byte(at) == 0x7f) text[at] = '?';
  }
  return text;
}

std::string padded(const std::string& text, std::size_t width) {
  return std::string(excess(width, text.size()), ' ') + text;
}

// The bytes, and their share of the GPU.
std::string row_of(std::size_t bytes, const Explanation& explanation, bool is_estimated = false) {
  const std::size_t percent = (200 * bytes / explanation.total_bytes + 1) / 2;
  return "\n" + padded((is_estimated ? "~" : "") + format_bytes(bytes), 13) +
         padded(std::to_string(percent), 5) + "%  ";
}

std::string counted(std::size_t count, const char* noun) {
  return std::to_string(count) + " " + noun + (count == 1 ? "" : "s");
}

// The path of an installed file starts at its package.
std::string short_place_of(Frame frame) {
  constexpr std::string_view folder = "-packages/";
  if (const std::size_t at = frame.file.rfind(folder); at != std::string::npos)
    frame.file.erase(0, at + folder.size());
  return place_of(frame);
}

std::string lines_text(const Explanation& explanation) {
  const Lines& lines = explanation.lines;
  if (lines.by_library.empty()) return "";
  if (lines.largest.empty() && !lines.more)
    return explanation.samples
               ? "No live block was sampled. With stacks=\"all\", every line is named.\n"
               : "No line is named, since stacks=\"off\".\n";
  std::size_t blocks_width = 0, library_width = 0;
  for (const Line& line : lines.largest) {
    blocks_width = std::max(blocks_width, std::to_string(line.blocks).size());
    library_width = std::max(library_width, line.library.size());
  }
  const bool any_estimate = std::ranges::any_of(lines.largest, &Line::is_estimated);
  std::string text = "The lines that hold the most on GPU " + std::to_string(explanation.device) +
                     (any_estimate ? " (~ is estimated from samples):" : ":");
  for (const Line& line : lines.largest) {
    const std::string figures = row_of(line.bytes, explanation, line.is_estimated) +
                                padded(std::to_string(line.blocks), blocks_width) +
                                (line.blocks == 1 ? " block   " : " blocks  ") +
                                padded(printable(line.library), library_width) + "  ";
    text += figures + place_of(line);
    const std::string indent = "\n" + padded("", figures.size() + 1);
    const bool is_first = &line == &lines.largest.front();
    for (const auto& [frame, bytes] :
         line.model_frames | std::views::take(is_first ? model_frames_shown : 1))
      text += indent + format_bytes(bytes) + " of it at " + short_place_of(frame);
    if (!is_first) continue;
    // A model's line is seldom at fault itself, so the first also gets those that called it.
    for (std::size_t depth = 0; depth < std::min(line.callers.size(), callers_shown); ++depth)
      text += indent + "from " + place_of(line.callers[depth]);
  }
  if (lines.more)
    text += row_of(lines.bytes_of_more, explanation) + "in " + counted(lines.more, "more line");
  return text + "\n";
}

}  // namespace

std::string place_of(const Frame& frame) {
  return printable(frame.file + ":" + std::to_string(frame.line) + " in " + frame.function);
}

std::string place_of(const Line& line) {
  std::string text = place_of(line.frame);
  if (line.frame.file.empty()) text = line.nodes.empty() ? "(no Python frame)" : "(backward pass)";
  if (!line.nodes.empty()) text += " by " + printable(line.nodes.front());
  if (line.nodes.size() > 1) text += " and " + counted(line.nodes.size() - 1, "more node");
  return text;
}

std::vector<std::pair<std::string, std::size_t>> account_rows(const Explanation& explanation) {
  std::vector<std::pair<std::string, std::size_t>> rows;
  for (const auto& [library, bytes] : explanation.lines.by_library)
    rows.emplace_back("live in " + (library == "other" ? "other libraries" : printable(library)),
                      bytes);
  const auto add = [&](const char* label, std::size_t bytes) {
    if (bytes) rows.emplace_back(label, bytes);
  };
  add("kept for CUDA graphs and MemPools", explanation.graph_bytes);
  add("stranded in partly used pages", explanation.stranded_bytes);
  add("idle in the pool", explanation.idle_bytes);
  if (!explanation.knows_free_bytes) {
    add("free or in other processes: this one has not used the GPU", explanation.total_bytes);
    return rows;
  }
  add(explanation.has_pool ? "outside the pool: other processes, other allocators, CUDA itself"
                           : "unseen: the RMM resource's, other processes', or CUDA's own",
      explanation.outside_bytes);
  rows.emplace_back("free", explanation.free_bytes);
  return rows;
}

std::string account_title(const Explanation& explanation) {
  const std::size_t overflow = explanation.overflow_bytes;
  return "All " + format_bytes(explanation.total_bytes) + " of GPU " +
         std::to_string(explanation.device) +
         (overflow ? ", and " + format_bytes(overflow) + " of overflow on the host" : "");
}

std::vector<std::pair<std::string, std::size_t>> region_rows(const Explanation& explanation) {
  std::vector<std::pair<std::string, std::size_t>> rows;
  const auto quoted = [](const std::string& name) { return '"' + printable(name) + '"'; };
  for (const auto& [name, bytes] : explanation.region_bytes)
    rows.emplace_back("held by " + quoted(name), bytes);
  for (const auto& [name, bytes] : explanation.paused_bytes)
    rows.emplace_back("paused, and needed to resume " + (name.empty() ? "the pool" : quoted(name)),
                      bytes);
  std::ranges::stable_sort(rows, std::greater(), [](const auto& row) { return row.second; });
  return rows;
}

std::string to_text(const Explanation& explanation) {
  std::string text = lines_text(explanation) + account_title(explanation) + ":";
  for (const auto& [label, bytes] : account_rows(explanation))
    text += row_of(bytes, explanation) + label;
  const auto regions = region_rows(explanation);
  if (!regions.empty()) text += "\nRegions and pauses:";
  for (const auto& [label, bytes] : regions | std::views::take(regions_shown))
    text += row_of(bytes, explanation) + label;
  if (regions.size() > regions_shown)
    text += "\n" + padded("", 21) + "and " + counted(regions.size() - regions_shown, "smaller one");
  return text;
}

}  // namespace rmm_ext

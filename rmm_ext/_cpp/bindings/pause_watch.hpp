#pragma once

namespace rmm_ext {

// Tells the adaptor whether anything is paused. Call it after each pause or resume.
void note_pauses(int device);

}  // namespace rmm_ext

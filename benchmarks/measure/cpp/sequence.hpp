// A recorded program, as sequence.py describes it.
#pragma once

#include <cstdint>

enum Action : int16_t {
  allocate,
  deallocate,
  end_step,
  allocate_buffer,
  free_buffer,
  work,
  record,
  wait_for_record,
  await_record,
  await_stream,
  await_device,
  record_stream,
  empty_cache,
  begin_capture,
  end_capture,
};

struct Event {
  Action action;
  int16_t stream;
  int32_t block;
  int64_t bytes;
};

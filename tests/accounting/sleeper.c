// An allocator for torch.cuda.MemPool with one segment, whose pages it can give up and take again.
#include <stddef.h>
#include <stdint.h>

int cuMemAddressReserve(uint64_t *, size_t, size_t, uint64_t, uint64_t);
int cuMemCreate(uint64_t *, size_t, const void *, uint64_t);
int cuMemMap(uint64_t, size_t, size_t, uint64_t, uint64_t);
int cuMemUnmap(uint64_t, size_t);
int cuMemRelease(uint64_t);

static uint64_t segment, pages;
static size_t length;

int wake(void) {
  const uint64_t on_device_zero[4] = {1, 1};
  return cuMemCreate(&pages, length, on_device_zero, 0) || cuMemMap(segment, length, 0, pages, 0);
}

int doze(void) { return cuMemUnmap(segment, length) || cuMemRelease(pages); }

void *take(size_t size) {
  length = size;
  return cuMemAddressReserve(&segment, size, 0, 0, 0) || wake() ? NULL : (void *)segment;
}

void give_back(void) {}

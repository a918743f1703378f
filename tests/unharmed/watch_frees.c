// Deletes a C++ block all the time from a thread of its own, as an operator without the GIL might, and notices
// whether the block is freed at once.

#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>

void *_Znwm(size_t size);
void _ZdlPv(void *block);
void __libc_free(void *block);

static __thread void *awaited;
volatile long deleted, deferred;

void free(void *block) {
    if (block == awaited) awaited = NULL;
    __libc_free(block);
}

static void *keep_deleting(void *unused) {
    for (;; deleted++) {
        _ZdlPv(awaited = _Znwm(64));
        deferred += awaited != NULL;
    }
}

void start(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, keep_deleting, NULL);
}

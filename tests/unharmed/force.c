// Takes a census at Python's safe points: between any two bytecodes at which the agent could take one.
// Where there is no agent it does everything else, so that a bare run differs in nothing but the census.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>

// Python runs at most this many pending calls at one safe point.
#define CALLS_AT_A_POINT 32
#define CENSUS_AND_SEARCH 6

int Py_AddPendingCall(int (*call)(void *), void *argument);

static void (*census)(unsigned tasks);
static unsigned random_state, longest_gap, calls_left, censuses_left, is_queued;

static int at_safe_point(void *unused) {
    is_queued = censuses_left != 0;
    if (!is_queued) return 0;
    if (calls_left-- == 0) {
        calls_left = CALLS_AT_A_POINT * (1 + rand_r(&random_state) % longest_gap) - 1;
        censuses_left--;
        if (census) census(CENSUS_AND_SEARCH);
    }
    Py_AddPendingCall(at_safe_point, unused);
    return 0;
}

// A gap of 1 is every safe point. Longer gaps are drawn from the seed.
void force(unsigned seed, unsigned gap, unsigned most) {
    census = dlsym(RTLD_DEFAULT, "vramscope_run_tasks_now");
    random_state = seed, longest_gap = gap, calls_left = 0, censuses_left = most;
    if (!is_queued) is_queued = Py_AddPendingCall(at_safe_point, 0) == 0;
}

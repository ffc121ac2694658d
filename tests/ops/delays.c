// Preloaded into a broker, to make it slow in chosen places. delays.py builds it.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Each sync takes 200 ms longer while the file in SLOW_DISK exists. While the one in HELD_DISK does, a sync makes that
// one byte long, and waits.
int fdatasync(int file) {
    while (truncate(getenv("HELD_DISK"), 1) == 0) usleep(1000);
    if (access(getenv("SLOW_DISK"), F_OK) == 0) usleep(200000);
    return syscall(SYS_fdatasync, file);
}

static int (*read_clock)(clockid_t, struct timespec *);
static __thread time_t added_cpu_seconds;

int clock_gettime(clockid_t clock, struct timespec *time) {
    if (!read_clock) read_clock = dlsym(RTLD_NEXT, "clock_gettime");
    int result = read_clock(clock, time);
    if (clock == CLOCK_THREAD_CPUTIME_ID) time->tv_sec += added_cpu_seconds;
    return result;
}

// The turn that reads one of these words stops the process, or takes 6 ms and seems to compute for all its length. A turn
// that really computed would spend most of its time waiting for a core, if the machine is busy.
ssize_t recv(int socket, void *buffer, size_t room, int flags) {
    ssize_t len = syscall(SYS_recvfrom, socket, buffer, room, flags, NULL, NULL);
    if (len > 0 && memmem(buffer, len, "<stop>", 6)) raise(SIGSTOP);
    if (len > 0 && memmem(buffer, len, "<compute>", 9)) {
        usleep(6000);
        added_cpu_seconds += 60;
    }
    return len;
}

// Preloaded into a broker, to make it slow in chosen places. delays.py builds it.

#define _GNU_SOURCE
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Each sync takes 200 ms longer while the file in SLOW_DISK exists.
int fdatasync(int file) {
    if (access(getenv("SLOW_DISK"), F_OK) == 0) usleep(200000);
    return syscall(SYS_fdatasync, file);
}

static double cpu_seconds(void) {
    struct timespec time;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

// The turn that reads one of these words stops the process, or computes for 6 ms.
ssize_t recv(int socket, void *buffer, size_t room, int flags) {
    ssize_t len = syscall(SYS_recvfrom, socket, buffer, room, flags, NULL, NULL);
    if (len > 0 && memmem(buffer, len, "<stop>", 6)) raise(SIGSTOP);
    if (len > 0 && memmem(buffer, len, "<compute>", 9)) {
        for (double end = cpu_seconds() + 0.006; cpu_seconds() < end;) {}
    }
    return len;
}

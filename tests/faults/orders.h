/* How a test steers a program that was built to fail: by a file that both map. */
#ifndef BULKHEAD_TESTS_FAULTS_ORDERS_H
#define BULKHEAD_TESTS_FAULTS_ORDERS_H

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Maps the file that this environment variable names. */
static inline void *map_orders(const char *variable, size_t size) {
    const char *path = getenv(variable);
    const int fd = path != NULL ? open(path, O_RDWR | O_CLOEXEC) : -1;
    void *orders = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (orders == MAP_FAILED)
        abort();
    close(fd);
    return orders;
}

#endif

/* Preloaded into a broker, so that `ensemble.test` has the addresses 127.0.0.2 and 127.0.0.1. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <netdb.h>
#include <string.h>

int getaddrinfo(const char *name, const char *service, const struct addrinfo *hints,
                struct addrinfo **found) {
    typeof(&getaddrinfo) real = dlsym(RTLD_NEXT, "getaddrinfo");
    if (!name || strcmp(name, "ensemble.test") != 0)
        return real(name, service, hints, found);
    int error = real("127.0.0.2", service, hints, found);
    return error ? error : real("127.0.0.1", service, hints, &(*found)->ai_next);
}

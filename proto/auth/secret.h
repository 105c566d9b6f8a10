/* The shared secret, and the keyed hashes that prove knowledge of it. */
#pragma once

#include "proto/base/bytes.h"
#include "proto/base/error.h"

enum { SECRET_MIN_SIZE = 16, SECRET_MAX_SIZE = 4096, SECRET_MAC_SIZE = 32 };

/* A key derived from the secret. Zeroed, it stands for no secret. */
struct secret {
    bool present;
    uint8_t key[32];
};

/* While a secret is being changed there is a second, which is accepted too. The first signs. */
struct secret_pair {
    struct secret first;
    struct secret second;
};

/* Not in constant time, so only for secrets that are both our own. */
static inline bool secret_equal(const struct secret *a, const struct secret *b)
{
    return memcmp(a, b, sizeof *a) == 0;
}

/* One LF or CRLF at the end is not part of the secret. */
enum status secret_from_bytes(struct secret *secret, struct bytes text, struct error *err);
enum status secret_from_file(struct secret *secret, const char *path, struct error *err);

/* purpose keeps a MAC made for one use from serving another. */
void secret_sign(const struct secret *secret, const char *purpose, struct bytes message,
                 uint8_t mac[SECRET_MAC_SIZE]);
bool secret_verify(const struct secret *secret, const char *purpose, struct bytes message,
                   const uint8_t mac[SECRET_MAC_SIZE]);

/* Which of the two has made the MAC, or NULL. It takes as long whether or not they are present. */
const struct secret *secret_pair_verify(const struct secret_pair *secrets, const char *purpose,
                                        struct bytes message, const uint8_t mac[SECRET_MAC_SIZE]);

/* Unpredictable bytes from the kernel. False if it has none to give. */
bool secret_random(void *out, size_t size);

#include "proto/auth/secret.h"

#include <errno.h>
#include <fcntl.h>
#include <sodium.h>
#include <sys/random.h>
#include <unistd.h>

#include "proto/base/text.h"

/* HMAC-SHA-256 needs no sodium_init(), which may abort. */
static void keyed_hash(struct bytes key, const char *purpose, struct bytes message, uint8_t *mac)
{
    crypto_auth_hmacsha256_state state;

    crypto_auth_hmacsha256_init(&state, key.data, key.size);
    crypto_auth_hmacsha256_update(&state, (const uint8_t *)purpose, strlen(purpose) + 1);
    if (message.size > 0)
        crypto_auth_hmacsha256_update(&state, message.data, message.size);
    crypto_auth_hmacsha256_final(&state, mac);
    sodium_memzero(&state, sizeof state);
}

enum status secret_from_bytes(struct secret *secret, struct bytes text, struct error *err)
{
    size_t given = text.size;

    if (text.size > 0 && text.data[text.size - 1] == '\n') {
        text.size--;
        if (text.size > 0 && text.data[text.size - 1] == '\r')
            text.size--;
    }
    if (text.size < SECRET_MIN_SIZE)
        return FAIL(err, STATUS_INVALID,
                    "the secret has %zu bytes%s and needs at least %d; make one with "
                    "`kvctl secret FILE`",
                    text.size, given > text.size ? " before its newline" : "", SECRET_MIN_SIZE);
    if (text.size > SECRET_MAX_SIZE)
        return FAIL(err, STATUS_INVALID,
                    "the secret is longer than %d bytes; make one with `kvctl secret FILE`",
                    SECRET_MAX_SIZE);
    keyed_hash(text, "kvd secret", bytes_of(NULL, 0), secret->key);
    secret->present = true;
    return STATUS_OK;
}

static ssize_t read_whole(int fd, uint8_t *buffer, size_t capacity)
{
    size_t size = 0;

    while (size < capacity) {
        ssize_t got = read(fd, buffer + size, capacity - size);
        if (got == 0)
            break;
        if (got < 0 && errno != EINTR)
            return -1;
        size += got > 0 ? (size_t)got : 0;
    }
    return (ssize_t)size;
}

enum status secret_from_file(struct secret *secret, const char *path, struct error *err)
{
    uint8_t text[SECRET_MAX_SIZE + sizeof "\r\n"];
    int fd = open(path, O_RDONLY | O_CLOEXEC);
    ssize_t size = fd < 0 ? -1 : read_whole(fd, text, sizeof text);
    enum status status;

    if (size < 0)
        status = FAIL(err, errno == EACCES ? STATUS_DENIED : STATUS_INVALID,
                      "cannot read it: %m; check its path and permissions, or make one with "
                      "`kvctl secret FILE`");
    else
        status = secret_from_bytes(secret, bytes_of(text, (size_t)size), err);
    if (status != STATUS_OK)
        error_prefix(err, "secret file %s", ESCAPED(path));
    if (fd >= 0)
        close(fd);
    sodium_memzero(text, sizeof text);
    return status;
}

void secret_sign(const struct secret *secret, const char *purpose, struct bytes message,
                 uint8_t mac[SECRET_MAC_SIZE])
{
    keyed_hash(bytes_of(secret->key, sizeof secret->key), purpose, message, mac);
}

bool secret_verify(const struct secret *secret, const char *purpose, struct bytes message,
                   const uint8_t mac[SECRET_MAC_SIZE])
{
    uint8_t expected[SECRET_MAC_SIZE];

    secret_sign(secret, purpose, message, expected);
    return crypto_verify_32(expected, mac) == 0;
}

const struct secret *secret_pair_verify(const struct secret_pair *secrets, const char *purpose,
                                        struct bytes message, const uint8_t mac[SECRET_MAC_SIZE])
{
    bool by_first = secret_verify(&secrets->first, purpose, message, mac);
    bool by_second = secret_verify(&secrets->second, purpose, message, mac);

    return by_first && secrets->first.present     ? &secrets->first
           : by_second && secrets->second.present ? &secrets->second
                                                  : NULL;
}

bool secret_random(void *out, size_t size)
{
    for (size_t done = 0; done < size;) {
        ssize_t got = getrandom((uint8_t *)out + done, size - done, 0);
        if (got < 0 && errno != EINTR)
            return false;
        done += got > 0 ? (size_t)got : 0;
    }
    return true;
}

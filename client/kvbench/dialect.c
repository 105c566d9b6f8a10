#include <strings.h>

#include "client/kvbench/dialect_private.h"
#include "proto/base/text.h"

const struct dialect *dialect_of(const char *address)
{
    static const struct dialect *const dialects[] = {&memcached_dialect, &valkey_dialect};

    for (size_t i = 0; address && i < COUNT_OF(dialects); i++) {
        size_t size = strlen(dialects[i]->name);

        if (strncasecmp(address, dialects[i]->name, size) == 0 &&
            strncmp(address + size, "://", strlen("://")) == 0)
            return dialects[i];
    }
    return NULL;
}

enum status dialect_unexpected(const struct dialect *dialect, struct bytes line, struct error *err)
{
    char text[100];

    return FAIL(err, STATUS_PROTOCOL,
                "the server sent \"%s\", which is no reply to the command; check that the "
                "address is that of a %s port",
                text_escape(text, sizeof text, line.data, line.size), dialect->name);
}

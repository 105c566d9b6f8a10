#include "proto/placement/placement.h"

#include <stdio.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "proto/base/text.h"
#include "proto/placement/private.h"

bool placement_name_is_valid(const char *text)
{
    size_t size = strspn(text, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789._-");

    return size > 0 && size < WIRE_NAME_SIZE && text[size] == '\0';
}

enum status members_add(struct members *members, const char *name, struct error *err)
{
    if (!placement_name_is_valid(name))
        return FAIL(err, STATUS_INVALID,
                    "\"%s\" cannot name a node; use 1 to %d letters, digits, '.', '_' or '-'",
                    ESCAPED(name), WIRE_NAME_SIZE - 1);
    if (members_find(members, name) >= 0)
        return FAIL(err, STATUS_INVALID, "the member \"%s\" is listed twice; list it once", name);
    if (members->count == WIRE_MAX_MEMBERS)
        return FAIL(err, STATUS_TOO_LARGE, "a cluster has at most %d members", WIRE_MAX_MEMBERS);

    uint32_t at = members->count++;
    for (; at > 0 && strcmp(members->names[at - 1], name) > 0; at--) {
        memcpy(members->names[at], members->names[at - 1], WIRE_NAME_SIZE);
        members->hashes[at] = members->hashes[at - 1];
    }
    snprintf(members->names[at], WIRE_NAME_SIZE, "%s", name);
    members->hashes[at] = placement_hash(bytes_of(name, strlen(name)));
    return STATUS_OK;
}

int names_find(const char (*names)[WIRE_NAME_SIZE], uint32_t count, const char *name)
{
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(names[i], name) == 0)
            return (int)i;
    return -1;
}

bool names_match(const char (*names)[WIRE_NAME_SIZE], uint32_t count, const struct members *members)
{
    if (count != members->count)
        return false;
    for (uint32_t i = 0; i < count; i++)
        if (strcmp(names[i], members->names[i]) != 0)
            return false;
    return true;
}

char *names_format(char *out, size_t capacity, const char (*names)[WIRE_NAME_SIZE], uint32_t count)
{
    size_t used = 0;

    out[0] = '\0';
    for (uint32_t i = 0; i < count && used < capacity; i++)
        used += (size_t)snprintf(out + used, capacity - used, "%s%s", i ? "," : "", names[i]);
    return out;
}

int members_find(const struct members *members, const char *name)
{
    return names_find(members->names, members->count, name);
}

bool members_equal(const struct members *a, const struct members *b)
{
    return names_match(a->names, a->count, b);
}

char *members_format(char *out, size_t capacity, const struct members *members)
{
    return names_format(out, capacity, members->names, members->count);
}

uint64_t placement_hash(struct bytes key)
{
    return XXH3_64bits(key.data, key.size);
}

uint32_t placement_node(const struct members *members, uint64_t hash)
{
    return rendezvous(members->hashes, members->count, hash);
}

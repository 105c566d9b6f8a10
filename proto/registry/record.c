#include "proto/registry/record.h"

#include <inttypes.h>

#include "proto/base/codec.h"
#include "proto/base/text.h"

#define MAGIC "kvdR"
#define PURPOSE "registry record"

enum { MAGIC_SIZE = sizeof MAGIC - 1, CHECKSUM_SIZE = 8 };
enum { TRAILER_SIZE = SECRET_MAC_SIZE + CHECKSUM_SIZE };
enum { FLAG_SIGNED = 1, FLAG_NEEDS_SECRET = 2 };

static void encode_members(struct encoder *out, const struct node_record *node)
{
    encode_text(out, node->name);
    out->failed |= node->members.count > WIRE_MAX_MEMBERS;
    encode_u8(out, (uint8_t)node->members.count);
    for (uint32_t i = 0; i < node->members.count && !out->failed; i++)
        encode_text(out, node->members.names[i]);
}

static void decode_members(struct decoder *in, struct node_record *node)
{
    decode_text(in, node->name, sizeof node->name);
    for (uint32_t left = decode_u8(in); left > 0 && !in->failed; left--) {
        char name[WIRE_NAME_SIZE];
        struct error ignored;

        decode_text(in, name, sizeof name);
        in->failed |= members_add(&node->members, name, &ignored) != STATUS_OK;
    }
    in->failed |= members_find(&node->members, node->name) < 0;
}

static void encode_addresses(struct encoder *out, const struct node_record *node)
{
    encode_u64(out, node->instance);
    out->failed |= node->address_count > REGISTRY_MAX_ADDRESSES;
    encode_u8(out, (uint8_t)node->address_count);
    for (uint32_t i = 0; i < node->address_count && !out->failed; i++) {
        encode_text(out, node->addresses[i].host);
        encode_u16(out, node->addresses[i].port);
    }
}

static void decode_addresses(struct decoder *in, struct node_record *node)
{
    node->instance = decode_u64(in);
    node->address_count = decode_u8(in);
    in->failed |= node->address_count > REGISTRY_MAX_ADDRESSES;
    for (uint32_t i = 0; i < node->address_count && !in->failed; i++) {
        struct endpoint *address = &node->addresses[i];

        decode_text(in, address->host, sizeof address->host);
        address->port = decode_u16(in);
        in->failed |= address->host[0] == '\0' || address->port == 0;
    }
}

static void encode_qps(struct encoder *out, const struct qp_bytes *qps)
{
    out->failed |= qps->size > sizeof qps->data;
    encode_u16(out, qps->size);
    encode_bytes(out, qps->data, qps->size);
}

static void decode_qps(struct decoder *in, struct qp_bytes *qps)
{
    qps->size = decode_u16(in);
    in->failed |= qps->size > sizeof qps->data;
    if (!in->failed)
        decode_bytes(in, qps->data, qps->size);
}

struct bytes record_encode(uint8_t buffer[RECORD_MAX_SIZE], const struct record_context *context,
                           const struct node_record *node)
{
    struct encoder out = {.capacity = RECORD_MAX_SIZE};
    uint8_t mac[SECRET_MAC_SIZE] = {0};
    uint8_t flags = 0;

    out.data = buffer;
    if (context->secret->present)
        flags = context->allow_anonymous ? FLAG_SIGNED : FLAG_SIGNED | FLAG_NEEDS_SECRET;
    encode_bytes(&out, MAGIC, MAGIC_SIZE);
    encode_u16(&out, RECORD_VERSION);
    encode_u8(&out, (uint8_t)context->kind);
    encode_u8(&out, flags);
    encode_u64(&out, context->unix_ms);
    encode_text(&out, context->key);
    if (context->kind != RECORD_CLIENT)
        encode_members(&out, node);
    if (context->kind == RECORD_NODE)
        encode_addresses(&out, node);
    if (context->kind != RECORD_MEMBERS)
        encode_qps(&out, &node->rdma);
    if (context->secret->present)
        secret_sign(context->secret, PURPOSE, encoded(&out), mac);
    encode_bytes(&out, mac, sizeof mac);
    encode_u64(&out, placement_hash(encoded(&out)));
    return out.failed ? bytes_of(buffer, 0) : encoded(&out);
}

/* The version comes before the checksum, which another version may lay out differently. */
static enum status check_envelope(struct bytes in, struct error *err)
{
    if (in.size < MAGIC_SIZE + sizeof(uint16_t) || memcmp(in.data, MAGIC, MAGIC_SIZE) != 0)
        return FAIL(err, STATUS_NOT_FOUND,
                    "is foreign: kvd did not write it; keep other programs off the keys that "
                    "start with \"kvd:\"");
    uint16_t version = load_u16(in.data + MAGIC_SIZE);
    if (version != RECORD_VERSION)
        return FAIL(err, STATUS_NOT_FOUND,
                    "has format version %u, and this kvd reads version %d; upgrade the older end",
                    version, RECORD_VERSION);
    if (in.size < MAGIC_SIZE + sizeof version + TRAILER_SIZE || in.size > RECORD_MAX_SIZE ||
        load_u64(in.data + in.size - CHECKSUM_SIZE) !=
            placement_hash(bytes_of(in.data, in.size - CHECKSUM_SIZE)))
        return FAIL(err, STATUS_NOT_FOUND,
                    "is damaged: its checksum is wrong; a running node replaces it in a moment");
    return STATUS_OK;
}

static enum status check_signature(struct bytes message, uint8_t flags,
                                   const struct record_context *context, struct error *err)
{
    if (context->ignores_signatures)
        return STATUS_OK;
    if (!context->secret->present) {
        if (flags & FLAG_NEEDS_SECRET)
            return FAIL(err, STATUS_DENIED,
                        "needs a secret, and none was given; name the cluster's secret file with "
                        "--secret-file or KVD_SECRET_FILE (for kvd, auth.secret_file)");
    } else if (!(flags & FLAG_SIGNED)) {
        if (context->kind != RECORD_CLIENT || !context->allow_anonymous)
            return FAIL(err, STATUS_DENIED,
                        "is not signed, since its writer has no secret; give both ends the same "
                        "secret file, or neither");
    } else if (!secret_verify(context->secret, PURPOSE, message, message.data + message.size)) {
        return FAIL(err, STATUS_DENIED,
                    "was signed with another secret; give every node and client a copy of the "
                    "same secret file");
    }
    return STATUS_OK;
}

static enum status check_date(uint64_t dated_ms, uint64_t unix_ms, struct error *err)
{
    uint64_t apart_ms = dated_ms > unix_ms ? dated_ms - unix_ms : unix_ms - dated_ms;

    if (apart_ms <= RECORD_MAX_SKEW_MS)
        return STATUS_OK;
    return FAIL(err, STATUS_NOT_FOUND,
                "is stale: it is dated %" PRIu64 " s in the %s; if its writer is running, set "
                "both clocks (timedatectl set-ntp true)",
                apart_ms / 1000, dated_ms > unix_ms ? "future" : "past");
}

enum status record_decode(struct bytes in, const struct record_context *context,
                          struct record *record, struct error *err)
{
    char key[RECORD_KEY_SIZE];
    uint8_t known[MAGIC_SIZE + sizeof(uint16_t)];
    enum status status = check_envelope(in, err);

    if (status != STATUS_OK)
        return status;
    struct bytes message = bytes_of(in.data, in.size - TRAILER_SIZE);
    struct decoder body = {.rest = message};
    decode_bytes(&body, known, sizeof known);
    uint8_t kind = decode_u8(&body);
    status = check_signature(message, decode_u8(&body), context, err);
    if (status != STATUS_OK)
        return status;

    *record = (struct record){.dated_ms = decode_u64(&body)};
    decode_text(&body, key, sizeof key);
    if (!body.failed && (kind != context->kind || strcmp(key, context->key) != 0))
        return FAIL(err, STATUS_NOT_FOUND, "is foreign: it was written for the key \"%s\"",
                    ESCAPED(key));
    if (kind != RECORD_CLIENT)
        decode_members(&body, &record->node);
    if (kind == RECORD_NODE)
        decode_addresses(&body, &record->node);
    if (kind != RECORD_MEMBERS)
        decode_qps(&body, &record->node.rdma);
    if (body.failed)
        return FAIL(err, STATUS_NOT_FOUND, "is damaged: a field is missing or out of bounds");
    return check_date(record->dated_ms, context->unix_ms, err);
}

#include "daemon/link/tcp/handshaker.h"

#include <openssl/ssl.h>
#include <openssl/x509.h>

/* TLS 1.3 wants a certificate, though no client looks at it: see tls.h. */
static bool certify(SSL_CTX *context, X509 *certificate, EVP_PKEY *key)
{
    X509_NAME *name = X509_get_subject_name(certificate);

    return X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC, (const uint8_t *)"kvd", -1, -1,
                                      0) &&
           X509_set_issuer_name(certificate, name) &&
           X509_gmtime_adj(X509_getm_notBefore(certificate), 0) &&
           ASN1_TIME_set_string(X509_getm_notAfter(certificate), "99991231235959Z") &&
           X509_set_pubkey(certificate, key) && X509_sign(certificate, key, EVP_sha256()) &&
           SSL_CTX_use_certificate(context, certificate) && SSL_CTX_use_PrivateKey(context, key);
}

static enum status make_key(SSL_CTX *context, struct error *err)
{
    EVP_PKEY *key = EVP_EC_gen("P-256");
    X509 *certificate = X509_new();
    bool made = key && certificate && certify(context, certificate, key);

    X509_free(certificate);
    EVP_PKEY_free(key);
    return made ? STATUS_OK : tls_failure(STATUS_SYSTEM, "cannot make a key for TLS", err);
}

enum status tls_handshaker_open(struct tls_handshaker *handshaker, struct error *err)
{
    if (tls_open_context(true, &handshaker->context, err) != STATUS_OK)
        return err->status;
    if (make_key(handshaker->context, err) == STATUS_OK &&
        loop_open(&handshaker->loop, err) == STATUS_OK)
        return STATUS_OK;
    SSL_CTX_free(handshaker->context);
    handshaker->context = NULL;
    return err->status;
}

void tls_handshaker_close(struct tls_handshaker *handshaker)
{
    loop_close(&handshaker->loop);
    SSL_CTX_free(handshaker->context);
}

static void take_step(struct offload *offload)
{
    struct tls_handshake *handshake = CONTAINER_OF(offload, struct tls_handshake, offload);
    struct error *outcome = &handshake->outcome;

    if (!handshake->is_unwanted &&
        (handshake->tls || tls_open_server(handshake->handshaker->context, handshake->fd,
                                           &handshake->tls, outcome) == STATUS_OK))
        outcome->status = tls_shake_hands(handshake->tls, outcome);
}

void tls_handshake_step(struct tls_handshake *handshake, struct loop *home,
                        void (*done)(struct offload *offload))
{
    offload_start(&handshake->offload, home, &handshake->handshaker->loop, take_step, done);
}

// Credentials from PEM files. They are checked here because gRPC would report a bad one only as a
// failed handshake, much later.
#include <errno.h>
#include <openssl/pem.h>
#include <openssl/x509v3.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/alloc.h"
#include "proto/rpc_internal.h"

enum {
    PEM_BYTES = 1 << 20
};

struct pems {
    char *certificate;
    char *key;
    char *authority;
};

static void release_pems(struct pems *pems) {
    free(pems->certificate);
    free(pems->key);
    free(pems->authority);
}

static enum status read_pem(const char *path, char **text, struct error *error) {
    if (path == NULL) {
        return STATUS_OK;
    }
    FILE *file = fopen(path, "re");
    if (file == NULL) {
        return error_set(error, STATUS_NOT_FOUND, "cannot read %s: %s", path, strerror(errno));
    }
    *text = alloc_array(PEM_BYTES + 1, 1);
    (*text)[fread(*text, 1, PEM_BYTES, file)] = '\0';
    fclose(file);
    return STATUS_OK;
}

static X509 *parse_certificate(const char *text) {
    BIO *source = BIO_new_mem_buf(text, -1);
    X509 *certificate = PEM_read_bio_X509(source, NULL, NULL, NULL);
    BIO_free(source);
    return certificate;
}

static EVP_PKEY *parse_key(const char *text) {
    BIO *source = BIO_new_mem_buf(text, -1);
    EVP_PKEY *key = PEM_read_bio_PrivateKey(source, NULL, NULL, ""); // Never asks for a password.
    BIO_free(source);
    return key;
}

static enum status refuse_date(const char *path, const char *fault, const ASN1_TIME *date,
                               struct error *error) {
    struct tm utc = {0};
    char text[32];
    ASN1_TIME_to_tm(date, &utc);
    strftime(text, sizeof text, "%F %T", &utc);
    return error_set(error, STATUS_FAILED_PRECONDITION, "the certificate %s %s %s UTC", path, fault,
                     text);
}

static enum status check_dates(const char *path, const X509 *certificate, struct error *error) {
    if (X509_cmp_current_time(X509_get0_notAfter(certificate)) < 0) {
        return refuse_date(path, "expired on", X509_get0_notAfter(certificate), error);
    }
    if (X509_cmp_current_time(X509_get0_notBefore(certificate)) > 0) {
        return refuse_date(path, "is not valid until", X509_get0_notBefore(certificate), error);
    }
    return STATUS_OK;
}

// The file may hold several authorities, and one that is in date is enough.
static enum status check_authority(const char *path, const char *text, struct error *error) {
    struct error cause;
    enum status status =
        error_set(&cause, STATUS_INVALID_ARGUMENT, "%s is not a PEM certificate", path);
    BIO *source = BIO_new_mem_buf(text, -1);
    X509 *authority;
    while (status != STATUS_OK && (authority = PEM_read_bio_X509(source, NULL, NULL, NULL))) {
        status = check_dates(path, authority, &cause);
        X509_free(authority);
    }
    BIO_free(source);
    if (status != STATUS_OK) {
        *error = cause;
    }
    return status;
}

static enum status check_pair(const struct rpc_tls *tls, X509 *certificate, const EVP_PKEY *key,
                              struct error *error) {
    if (certificate == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is not a PEM certificate",
                         tls->certificate);
    }
    if (key == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is not an unencrypted PEM key",
                         tls->key);
    }
    if (X509_check_private_key(certificate, key) != 1) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s is not the key of %s", tls->key,
                         tls->certificate);
    }
    unsigned exactly = X509_CHECK_FLAG_NEVER_CHECK_SUBJECT | X509_CHECK_FLAG_NO_WILDCARDS;
    if (tls->peer_name != NULL &&
        X509_check_host(certificate, tls->peer_name, 0, exactly, NULL) != 1) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "%s lacks subjectAltName=DNS:%s",
                         tls->certificate, tls->peer_name);
    }
    return check_dates(tls->certificate, certificate, error);
}

static enum status check_pems(const struct rpc_tls *tls, const struct pems *pems,
                              struct error *error) {
    if (pems->authority != NULL &&
        check_authority(tls->authority, pems->authority, error) != STATUS_OK) {
        return error->status;
    }
    if (pems->certificate == NULL) {
        return STATUS_OK;
    }
    X509 *certificate = parse_certificate(pems->certificate);
    EVP_PKEY *key = parse_key(pems->key);
    enum status status = check_pair(tls, certificate, key, error);
    X509_free(certificate);
    EVP_PKEY_free(key);
    return status;
}

static enum status load_pems(const struct rpc_tls *tls, struct pems *pems, struct error *error) {
    *pems = (struct pems){0};
    if ((tls->certificate == NULL) != (tls->key == NULL)) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "TLS needs a certificate and its key");
    }
    if (read_pem(tls->certificate, &pems->certificate, error) != STATUS_OK ||
        read_pem(tls->key, &pems->key, error) != STATUS_OK ||
        read_pem(tls->authority, &pems->authority, error) != STATUS_OK ||
        check_pems(tls, pems, error) != STATUS_OK) {
        return error->status;
    }
    return STATUS_OK;
}

enum status rpc_tls_check(const struct rpc_tls *tls, struct error *error) {
    struct pems pems;
    enum status status = load_pems(tls, &pems, error);
    release_pems(&pems);
    return status;
}

enum status rpc_tls_for_server(const struct rpc_tls *tls, grpc_server_credentials **credentials,
                               struct error *error) {
    if (tls->authority != NULL && tls->certificate == NULL) {
        return error_set(error, STATUS_INVALID_ARGUMENT, "TLS needs a certificate and its key");
    }
    struct pems pems;
    enum status status = load_pems(tls, &pems, error);
    if (status == STATUS_OK && pems.certificate == NULL) {
        *credentials = grpc_insecure_server_credentials_create();
    } else if (status == STATUS_OK) {
        grpc_ssl_pem_key_cert_pair pair = {pems.key, pems.certificate};
        *credentials = grpc_ssl_server_credentials_create_ex(
            pems.authority, &pair, 1,
            pems.authority != NULL ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                   : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
            NULL);
    }
    release_pems(&pems);
    return status;
}

enum status rpc_tls_for_channel(const struct rpc_tls *tls, grpc_channel_credentials **credentials,
                                struct error *error) {
    struct pems pems;
    enum status status = load_pems(tls, &pems, error);
    if (status == STATUS_OK && pems.certificate == NULL && pems.authority == NULL) {
        *credentials = grpc_insecure_credentials_create();
    } else if (status == STATUS_OK) {
        grpc_ssl_pem_key_cert_pair pair = {pems.key, pems.certificate};
        *credentials = grpc_ssl_credentials_create_ex(
            pems.authority, pems.certificate != NULL ? &pair : NULL, NULL, NULL);
    }
    release_pems(&pems);
    return status;
}

bool rpc_tls_peer_is_named(grpc_call *call, const char *name) {
    grpc_auth_context *context = grpc_call_auth_context(call);
    grpc_auth_property_iterator names =
        grpc_auth_context_find_properties_by_name(context, GRPC_X509_SAN_PROPERTY_NAME);
    bool named = false;
    const grpc_auth_property *each;
    while (!named && (each = grpc_auth_property_iterator_next(&names)) != NULL) {
        named = each->value_length == strlen(name) && strcasecmp(each->value, name) == 0;
    }
    grpc_auth_context_release(context);
    return named;
}

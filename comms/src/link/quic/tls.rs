//! TLS in which each side proves that it has the job's token.
//!
//! Every rank derives the same Ed25519 key from the token and the job's id, presents it as a raw
//! public key (RFC 7250), and accepts no other.

use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::client::{AlwaysResolvesClientRawPublicKeys, Resumption};
use rustls::crypto::ring::{cipher_suite, sign};
use rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::server::AlwaysResolvesServerRawPublicKeys;
use rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use rustls::sign::CertifiedKey;
use rustls::{
    CertificateError, ClientConfig, DigitallySignedStruct, DistinguishedName, Error, ServerConfig,
    SignatureScheme,
};

use crate::gate::Pass;

/// What comes before an Ed25519 seed in PKCS #8 (RFC 8410).
const SEED_PREFIX: &[u8] = b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub(crate) fn configs(pass: &Pass) -> Result<(ClientConfig, ServerConfig), Error> {
    let seed = pass.token.sign(&[b"quic key", &pass.ticket.to_le_bytes()[..]].concat());
    let key = sign::any_eddsa_type(&[SEED_PREFIX, &seed].concat().into())?;
    let public = key.public_key().ok_or(Error::General("the key has no public half".into()))?;
    let public = CertificateDer::from(public.to_vec());
    let identity = Arc::new(CertifiedKey::new(vec![public.clone()], key));

    // QUIC needs this suite for its first packets anyway, and it is the fastest.
    let cipher_suites = vec![cipher_suite::TLS13_AES_128_GCM_SHA256];
    #[allow(deprecated, reason = "the post-quantum provider is a second, far larger library")]
    let provider = rustls::crypto::ring::default_provider();
    let provider = Arc::new(CryptoProvider { cipher_suites, ..provider });
    let verifier = Arc::new(OnlyOurKey { public, provider: provider.clone() });
    let versions = &[&rustls::version::TLS13];
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(versions)?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(
            identity.clone(),
        )));
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(versions)?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(identity)));
    client.enable_sni = false;
    client.resumption = Resumption::disabled();
    server.send_tls13_tickets = 0;
    Ok((client, server))
}

#[derive(Debug)]
struct OnlyOurKey {
    public: CertificateDer<'static>,
    provider: Arc<CryptoProvider>,
}

impl OnlyOurKey {
    fn check(&self, presented: &CertificateDer) -> Result<(), Error> {
        if *presented == self.public { Ok(()) } else { Err(CertificateError::UnknownIssuer.into()) }
    }
}

/// What the verifiers of both sides have in common.
macro_rules! signature_checks {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            Err(Error::General("only TLS 1.3 is spoken".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer,
            signed: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, Error> {
            let algorithms = &self.provider.signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(
                message,
                &self.public[..].into(),
                signed,
                algorithms,
            )
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for OnlyOurKey {
    signature_checks!();

    fn verify_server_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: &ServerName,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        self.check(presented).map(|()| ServerCertVerified::assertion())
    }
}

impl ClientCertVerifier for OnlyOurKey {
    signature_checks!();

    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        presented: &CertificateDer,
        _: &[CertificateDer],
        _: UnixTime,
    ) -> Result<ClientCertVerified, Error> {
        self.check(presented).map(|()| ClientCertVerified::assertion())
    }
}

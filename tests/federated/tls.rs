//! Which certificates are accepted, and the errors for unusable files.

use std::fs;

use rankwise::federated::{Client, Server, ServerConfig, Tls};
use rankwise::{ErrorKind, Result};

use crate::harness::{Certificates, assert_says, config};

/// One call between a new server and a site.
async fn call_once(server: Tls, site: Option<Tls>) -> Result<()> {
    let server = Server::start(ServerConfig::new(1).tls(server))?;
    // A peer that says nothing holds nobody up.
    let _silent = std::net::TcpStream::connect(server.address()).unwrap();
    let plain = config(server.address(), 0, 1);
    let mut client = Client::connect(site.map_or(plain.clone(), |tls| plain.tls(tls))).await?;
    assert_eq!(client.allgather(&[7u8, 9]).await?, [7, 9]);
    Ok(())
}

#[tokio::test]
#[ignore = "second tier: needs openssl"]
async fn each_end_admits_only_what_it_trusts() {
    let files = Certificates::self_signed(&["authority", "own", "other"]);
    files.issue("server", "authority", "IP:127.0.0.1");
    files.issue("site", "authority", "DNS:site.test");
    files.issue("stranger", "other", "IP:127.0.0.1");
    files.openssl("x509 -in own.pem -signkey own.key -days -1 -out expired.pem");
    fs::copy(files.path("own.key"), files.path("expired.key")).unwrap();
    let tls = |(name, trusted)| files.tls(name, trusted);

    for (server, site) in
        [(("server", "authority"), ("site", "authority")), (("own", "other"), ("other", "own"))]
    {
        call_once(tls(server), Some(tls(site))).await.unwrap();
    }
    for (trusted, site) in
        [("authority", "stranger"), ("authority", "own"), ("other", "own"), ("expired", "expired")]
    {
        assert_says(
            call_once(tls(("server", trusted)), Some(tls((site, "authority")))).await.unwrap_err(),
            "TLS",
        );
    }
    assert_says(call_once(tls(("server", "authority")), None).await.unwrap_err(), "TLS");
    for (server, trusted) in
        [("stranger", "authority"), ("site", "authority"), ("own", "other"), ("expired", "expired")]
    {
        let error = call_once(tls((server, "authority")), Some(tls(("site", trusted)))).await.unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Config, "{error}");
        assert_says(error, "invalid peer certificate");
    }
}

#[tokio::test]
#[ignore = "second tier: needs openssl"]
async fn files_from_any_editor_work_and_wrong_ones_are_named() {
    let files = Certificates::self_signed(&["a", "b"]);
    let saved =
        |file| format!("\u{feff}{}", fs::read_to_string(files.path(file)).unwrap().replace('\n', "\r\n"));
    fs::write(files.path("both.pem"), saved("a.pem") + saved("b.pem").trim_end()).unwrap();
    fs::write(files.path("a.key"), Vec::from_iter(saved("a.key").encode_utf16().flat_map(u16::to_le_bytes)))
        .unwrap();
    call_once(files.tls("a", "both"), Some(files.tls("b", "both"))).await.unwrap();

    for ([key, certificate, trusted], cause) in [
        (["none.key", "a.pem", "b.pem"], "none.key: No such file"),
        (["a.pem", "a.key", "b.pem"], "a.pem: it holds no unencrypted private key"),
        (["b.key", "a.pem", "b.pem"], "b.key: it does not go with"),
        (["a.key", "a.pem", "b.key"], "b.key: it holds no certificate"),
    ] {
        let tls = Tls::new(files.path(key), files.path(certificate), files.path(trusted));
        assert_says(call_once(tls.clone(), None).await.unwrap_err(), cause);
        assert_says(call_once(files.tls("a", "b"), Some(tls)).await.unwrap_err(), cause);
    }
}

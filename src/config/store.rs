//! One `[[store]]`: its addresses, its keys, and how it encrypts.

use std::path::Path;

use url::Url;

use super::address::{addresses, base_url, check_bucket, known_urls, region, without_scheme, word};
pub use super::file::Kind;
use super::file::{self, Credentials};
use super::problem::{Problem, Problems};
use super::secret::Secret;
use super::values::{Expanded, Word};
use crate::message::key::Prefix;
use crate::message::keyring::Keyring;

#[derive(Clone)]
pub struct StoreConfig {
    pub name: String,
    pub kind: Kind,
    pub bucket: String,
    pub region: String,
    pub key_prefix: Prefix,
    pub keyring: Keyring,
    /// The bucket's address for requests, ending in `/`.
    pub endpoint: Url,
    /// The bucket's address for the URLs in the database, ending in `/`.
    pub public_url: Url,
    /// The public address that is the store's own, and no CDN's. It takes signed links.
    pub own_public_url: Url,
    /// Every address that a URL into this bucket can start with, each without its scheme.
    known_urls: Vec<String>,
    /// A page that hotlink protection allows, so that the privacy probe gets past it.
    pub referer: Option<Url>,
    /// The operator says that a refusal with no reason is a demand for a signature.
    pub cdn_asks_for_signature: bool,
    pub encrypt: bool,
    pub kms_key: Option<String>,
    pub keys: KeySource,
}

#[derive(Clone)]
pub enum KeySource {
    Given {
        access_key: Secret,
        secret_key: Secret,
        session_token: Option<Secret>,
    },
    /// The metadata service at this address hands them out.
    InstanceRole(Url),
}

impl StoreConfig {
    pub(super) fn resolve(
        raw: file::Store,
        key_prefix: &Prefix,
        keyring: &Keyring,
        dir: &Path,
        problems: &mut Problems,
    ) -> Option<Self> {
        problems.note(word("name", &raw.name.0, "-_"));
        let kind = raw.kind.as_ref().ok_or_else(|| Problem::new("kind", "add this key: cos, oss or s3"));
        let kind = problems.note(kind).map(|&Word(kind)| kind);
        let bucket = kind.and_then(|kind| problems.note(check_bucket(&raw.bucket.0, kind)));
        let region = kind.and_then(|kind| problems.note(region(&raw, kind)));
        let addresses = bucket.and_then(|()| problems.note(addresses(&raw, kind?, region.as_ref()?)));
        let public_url =
            raw.public_url.as_ref().map(|Expanded(url)| base_url("public_url", url, raw.allow_http));
        let public_url = problems.note(public_url.transpose());
        let referer = raw.referer.as_ref().map(|Expanded(page)| Url::parse(page)).transpose();
        let referer = problems
            .note(referer.map_err(|_| Problem::new("referer", "write a URL, such as https://app.example/")));
        let (kms_key, keys) = (problems.note(kms_key(&raw)), key_source(&raw, kind, dir, problems));

        let ((endpoint, own_public_url), kind, region, kms_key) = (addresses?, kind?, region?, kms_key?);
        let public_url = public_url?.unwrap_or_else(|| own_public_url.clone());
        Some(Self {
            known_urls: problems.note(known_urls(
                &raw,
                kind,
                &region,
                [&endpoint, &public_url, &own_public_url],
            ))?,
            name: raw.name.0,
            kind,
            bucket: raw.bucket.0,
            region,
            key_prefix: key_prefix.clone(),
            keyring: keyring.clone(),
            endpoint,
            public_url,
            own_public_url,
            referer: referer?,
            cdn_asks_for_signature: raw.cdn_asks_for_signature,
            encrypt: raw.encrypt.unwrap_or(kind != Kind::S3 || kms_key.is_some()),
            kms_key,
            keys: keys?,
        })
    }

    /// What follows each of this bucket's addresses that `url` starts with.
    pub fn paths_in<'a>(&self, url: &'a str) -> impl Iterator<Item = &'a str> {
        self.known_urls.iter().filter_map(|known| {
            let (start, path) = without_scheme(url).split_at_checked(known.len())?;
            start.eq_ignore_ascii_case(known).then_some(path)
        })
    }

    pub fn serves(&self, url: &str) -> bool {
        self.paths_in(url).next().is_some()
    }
}

fn kms_key(raw: &file::Store) -> Result<Option<String>, Problem> {
    match raw.kms_key.as_ref().map(|Expanded(id)| id) {
        Some(_) if raw.encrypt == Some(false) => {
            Err(Problem::new("kms_key", "remove this, or encrypt = false"))
        }
        Some(id) if id.is_empty() || !id.chars().all(|c| c.is_ascii_graphic()) => {
            Err(Problem::new("kms_key", "write the id of a KMS key, with no spaces"))
        }
        id => Ok(id.cloned()),
    }
}

fn key_source(
    raw: &file::Store,
    kind: Option<Kind>,
    dir: &Path,
    problems: &mut Problems,
) -> Option<KeySource> {
    // An unset token is commonly an empty variable.
    let token = raw.session_token.clone().filter(|token| !token.0.is_empty());
    if raw.credentials.0 == Credentials::InstanceRole {
        let keys = [
            &raw.access_key,
            &raw.access_key_file,
            &raw.secret_key,
            &raw.secret_key_file,
            &token,
            &raw.session_token_file,
        ];
        if keys.into_iter().any(Option::is_some) {
            problems.add(Problem::new(
                "credentials",
                "an instance role gives the keys, so remove them from this store",
            ));
        }
        return problems.note(metadata_url(raw, kind?)).map(KeySource::InstanceRole);
    }
    if raw.metadata_url.is_some() {
        problems.add(Problem::new("metadata_url", "remove this, or add credentials = \"instance_role\""));
    }
    let access_key =
        problems.note(Secret::required("access_key", &raw.access_key, &raw.access_key_file, dir));
    let secret_key =
        problems.note(Secret::required("secret_key", &raw.secret_key, &raw.secret_key_file, dir));
    let session_token =
        problems.note(Secret::optional("session_token", &token, &raw.session_token_file, dir));
    Some(KeySource::Given { access_key: access_key?, secret_key: secret_key?, session_token: session_token? })
}

fn metadata_url(raw: &file::Store, kind: Kind) -> Result<Url, Problem> {
    let usual_url = match kind {
        Kind::Cos => "http://metadata.tencentyun.com",
        Kind::Oss => "http://100.100.100.200",
        Kind::S3 => {
            return Err(Problem::new(
                "credentials",
                "only the kinds cos and oss have instance roles; give keys",
            ));
        }
    };
    match &raw.metadata_url {
        Some(Expanded(url)) if url.trim_end_matches('/') != usual_url => {
            base_url("metadata_url", url, raw.allow_http)
        }
        _ => base_url("metadata_url", usual_url, true),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const COS: &str = "kind='cos'\nbucket='m-125'\nregion='ap-guangzhou'";
    const OSS: &str = "kind='oss'\nbucket='m'\nregion='oss-cn-hangzhou'";
    const S3: &str = "kind='s3'\nbucket='m'";
    const COS_PUBLIC: &str = "https://m-125.cos.ap-guangzhou.myqcloud.com/";
    const OSS_PUBLIC: &str = "https://m.oss-cn-hangzhou.aliyuncs.com/";

    fn resolve(kind: &str, more: &str) -> Result<StoreConfig, Problem> {
        let raw =
            toml::from_str(&format!("name='a'\naccess_key='k'\nsecret_key='s'\n{kind}\n{more}")).unwrap();
        first_problem_of(raw)
    }

    fn first_problem_of(raw: file::Store) -> Result<StoreConfig, Problem> {
        let mut problems = Problems::default();
        let store =
            StoreConfig::resolve(raw, &Prefix::default(), &Keyring::default(), Path::new(""), &mut problems);
        problems.0.into_iter().next().map_or_else(|| Ok(store.unwrap()), Err)
    }

    #[test]
    fn requests_and_readers_get_the_right_hosts() {
        for (kind, more, endpoint, public) in [
            (COS, "", COS_PUBLIC, COS_PUBLIC),
            (COS, "internal=true", "https://m-125.cos-internal.ap-guangzhou.tencentcos.cn/", COS_PUBLIC),
            (COS, "endpoint='https://m-125.cos.ap-guangzhou.myqcloud.com'", COS_PUBLIC, COS_PUBLIC),
            (COS, "public_url='https://cdn.example/a'", COS_PUBLIC, "https://cdn.example/a/"),
            (OSS, "", OSS_PUBLIC, OSS_PUBLIC),
            (OSS, "endpoint='https://m.s3.oss-cn-hangzhou.aliyuncs.com'", OSS_PUBLIC, OSS_PUBLIC),
            (OSS, "internal=true", "https://m.oss-cn-hangzhou-internal.aliyuncs.com/", OSS_PUBLIC),
            (
                OSS,
                "endpoint='oss-cn-hangzhou-internal.aliyuncs.com'",
                "https://m.oss-cn-hangzhou-internal.aliyuncs.com/",
                OSS_PUBLIC,
            ),
            (OSS, "custom_domain='files.example'", "https://files.example/", "https://files.example/"),
            (S3, "endpoint='http://[::1]:9000/'", "http://[::1]:9000/m/", "http://[::1]:9000/m/"),
            (S3, "endpoint='s3.example/m'", "https://s3.example/m/", "https://s3.example/m/"),
            (
                S3,
                "endpoint='s3.example'\nvirtual_host=true",
                "https://m.s3.example/",
                "https://m.s3.example/",
            ),
        ] {
            let store = resolve(kind, more).unwrap();
            assert_eq!((store.endpoint.as_str(), store.public_url.as_str()), (endpoint, public));
            assert_eq!(store.encrypt, kind != S3);
        }
    }

    #[test]
    fn a_url_is_known_in_each_form_that_leads_into_the_bucket() {
        let oss = resolve(OSS, "internal=true\nother_urls=['files.example/old']").unwrap();
        let (cos, s3) = (resolve(COS, "").unwrap(), resolve(S3, "endpoint='s3.example:9000'").unwrap());
        for (store, url, known) in [
            (&oss, "https://oss-cn-hangzhou.aliyuncs.com/m/", true),
            (&oss, "http://M.oss-cn-hangzhou-internal.aliyuncs.com/", true),
            (&oss, "files.example/old/", true),
            (&cos, "https://cos.ap-guangzhou.myqcloud.com/m-125/", true),
            (&s3, "http://m.s3.example:9000/", true),
            (&oss, "https://oss-cn-hangzhou.aliyuncs.com/m2/", false),
            (&oss, "https://m.oss-cn-beijing.aliyuncs.com/", false),
            (&oss, "https://files.example/", false),
            (&cos, "https://m-125.cos.ap-guangzhou.myqcloud.com.example/", false),
            (&s3, "https://s3.example:9000/other/", false),
        ] {
            assert_eq!(store.serves(&format!("{url}identity-material/张/c1.json")), known, "{url}");
        }
    }

    #[test]
    fn an_instance_role_is_asked_only_when_it_is_named_and_no_keys_are() {
        let role = |kind, more: &str| {
            let raw =
                toml::from_str(&format!("name='a'\ncredentials='instance_role'\n{kind}\n{more}")).unwrap();
            match first_problem_of(raw).map(|store| store.keys) {
                Ok(KeySource::InstanceRole(url)) => url.into(),
                other => other.err().unwrap().key,
            }
        };
        assert_eq!(role(COS, ""), "http://metadata.tencentyun.com/");
        assert_eq!(role(OSS, ""), "http://100.100.100.200/");
        assert_eq!(role(OSS, "metadata_url='http://127.0.0.1:9'"), "http://127.0.0.1:9/");
        assert_eq!([role(OSS, "secret_key='s'"), role(S3, "endpoint='s3.example'")], ["credentials"; 2]);
        assert_eq!(resolve(OSS, "metadata_url='http://127.0.0.1:9'").err().unwrap().key, "metadata_url");
    }

    #[test]
    fn plain_http_off_loopback_must_be_asked_for() {
        assert!(resolve(S3, "endpoint='http://s3.example'").err().unwrap().hint.contains("allow_http"));
        assert!(resolve(S3, "endpoint='http://s3.example'\nallow_http=true").is_ok());
    }
}

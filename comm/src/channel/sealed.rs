//! Hands a secret over a way that others can read but not write, such as MPI or a shared folder.
//!
//! The recipient makes a key for this one message and shows its public half. The sender answers
//! with a key of its own, and the message under what X25519 makes of the two. Both are hexadecimal.

use ring::aead::{Aad, CHACHA20_POLY1305, LessSafeKey, Nonce, UnboundKey};
use ring::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use ring::hkdf::{HKDF_SHA256, Salt};
use ring::rand::SystemRandom;

const PUBLIC_BYTES: usize = 32;

/// What can open one message.
pub struct Recipient {
    private: EphemeralPrivateKey,
    public: Vec<u8>,
}

impl Default for Recipient {
    fn default() -> Self {
        let private = EphemeralPrivateKey::generate(&X25519, &SystemRandom::new());
        let private = private.expect("the system has a source of randomness");
        let public = private.compute_public_key().expect("the key is valid").as_ref().to_vec();
        Self { private, public }
    }
}

impl Recipient {
    /// What the sender needs, and anyone may see.
    pub fn public_key(&self) -> String {
        hex::encode(&self.public)
    }

    /// The message, if it was sealed for this recipient.
    pub fn open(self, sealed: &str) -> Option<String> {
        let mut sealed = hex::decode(sealed).ok()?;
        let (sender, text) = sealed.split_at_mut_checked(PUBLIC_BYTES)?;
        let both = [sender, &self.public[..]].concat();
        let text = self.agree(sender, &both)?.open_in_place(only_nonce(), Aad::empty(), text);
        String::from_utf8(text.ok()?.into()).ok()
    }

    fn agree(self, theirs: &[u8], both: &[u8]) -> Option<LessSafeKey> {
        let derive = |shared: &[u8]| {
            let secret = Salt::new(HKDF_SHA256, both).extract(shared);
            let key = secret.expand(&[b"hetr sealed message"], &CHACHA20_POLY1305).ok()?;
            Some(LessSafeKey::new(UnboundKey::from(key)))
        };
        agree_ephemeral(self.private, &UnparsedPublicKey::new(&X25519, theirs), derive).ok()?
    }
}

/// `message` for the recipient alone, if `public_key` is one.
pub fn seal(public_key: &str, message: &str) -> Option<String> {
    let (sender, theirs) = (Recipient::default(), hex::decode(public_key).ok()?);
    let (own, mut text) = (sender.public.clone(), message.as_bytes().to_vec());
    let key = sender.agree(&theirs, &[&own[..], &theirs].concat())?;
    key.seal_in_place_append_tag(only_nonce(), Aad::empty(), &mut text).ok()?;
    Some(hex::encode([own, text].concat()))
}

/// No key serves two messages.
fn only_nonce() -> Nonce {
    Nonce::assume_unique_for_key(Default::default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recipient_opens_a_message_and_only_an_unchanged_one() {
        let [own, other, cheated] = [(); 3].map(|()| Recipient::default());
        let sealed = seal(&own.public_key(), "the secret").unwrap();
        assert!(!sealed.contains(&hex::encode("secret")));
        assert_eq!(other.open(&sealed), None);
        assert_eq!(own.open(&sealed).unwrap(), "the secret");
        let longer = seal(&cheated.public_key(), "the secret").unwrap() + "00";
        assert_eq!(cheated.open(&longer), None);
        assert_eq!([seal("no key", "x"), seal("00", "x")], [None, None]);
    }
}

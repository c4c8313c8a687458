//! Lets one user read a folder that stays its owner's. Giving the folder away would let the user
//! change the reports in it, and a squashed root cannot give anything away.

use std::fs::File;
use std::io;

use rustix::fs::{XattrFlags, fsetxattr};
use rustix::io::Errno;

pub fn let_read(folder: &File, uid: u32) -> io::Result<()> {
    let flags = XattrFlags::empty();
    match fsetxattr(folder, "system.posix_acl_access", &posix(uid), flags) {
        Err(Errno::OPNOTSUPP) => Ok(fsetxattr(folder, "system.nfs4_acl", &nfs4(uid), flags)?),
        result => Ok(result?),
    }
}

/// `u::rwx,u:UID:r-x,g::---,m::r-x,o::---`, as in `linux/posix_acl_xattr.h`.
fn posix(uid: u32) -> Vec<u8> {
    const VERSION: u32 = 2;
    const OWNER: u16 = 0x01;
    const USER: u16 = 0x02;
    const OWNING_GROUP: u16 = 0x04;
    const MASK: u16 = 0x10;
    const OTHERS: u16 = 0x20;
    const NO_ID: u32 = u32::MAX;

    let mut acl = VERSION.to_le_bytes().to_vec();
    for (tag, permissions, id) in [
        (OWNER, 0o7_u16, NO_ID),
        (USER, 0o5, uid),
        (OWNING_GROUP, 0, NO_ID),
        (MASK, 0o5, NO_ID),
        (OTHERS, 0, NO_ID),
    ] {
        acl.extend(tag.to_le_bytes());
        acl.extend(permissions.to_le_bytes());
        acl.extend(id.to_le_bytes());
    }
    acl
}

/// `A::OWNER@:rwaDxtTcCy,A::UID:rxtcy`, in the XDR of RFC 7530, section 6.2.1.
fn nfs4(uid: u32) -> Vec<u8> {
    const ALLOW: u32 = 0;
    const NO_FLAGS: u32 = 0;
    const OWNERS_RIGHTS: u32 = 0x0016_01e7;
    const READERS_RIGHTS: u32 = 0x0012_00a1;

    let mut acl = 2_u32.to_be_bytes().to_vec();
    for (rights, who) in [
        (OWNERS_RIGHTS, "OWNER@"),
        (READERS_RIGHTS, &uid.to_string()),
    ] {
        let length = u32::try_from(who.len()).unwrap_or_default();
        for word in [ALLOW, NO_FLAGS, rights, length] {
            acl.extend(word.to_be_bytes());
        }
        acl.extend(who.as_bytes());
        acl.resize(acl.len().next_multiple_of(4), 0);
    }
    acl
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_names_in_an_nfs4_acl_are_padded_to_whole_words() {
        let expected = b"\0\0\0\x02\
            \0\0\0\0\0\0\0\0\0\x16\x01\xe7\0\0\0\x06OWNER@\0\0\
            \0\0\0\0\0\0\0\0\0\x12\0\xa1\0\0\0\x0512345\0\0\0";
        assert_eq!(nfs4(12_345), expected);
    }
}

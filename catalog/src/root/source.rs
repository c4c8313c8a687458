//! Where a root's files are: in a folder on disk, or in a tree in memory.

use std::io;

use crate::root::folder::Folder;
use crate::root::shape::{Access, Shape, Stamp};
use crate::root::tree::Tree;

#[derive(Debug)]
pub(super) enum Source {
    Folder(Folder),
    Tree(Tree),
}

impl Source {
    pub fn read(&self, path: &str) -> io::Result<Vec<u8>> {
        match self {
            Self::Folder(folder) => folder.read(path),
            Self::Tree(tree) => tree.read(path),
        }
    }

    pub fn head(&self, path: &str, count: usize) -> io::Result<Vec<u8>> {
        match self {
            Self::Folder(folder) => folder.head(path, count),
            Self::Tree(tree) => tree.head(path, count),
        }
    }

    pub fn read_at(&self, path: &str, offset: usize, count: usize) -> io::Result<Vec<u8>> {
        match self {
            Self::Folder(folder) => folder.read_at(path, offset, count),
            Self::Tree(tree) => {
                let head = tree.head(path, offset + count)?;
                Ok(head.get(offset..).unwrap_or_default().to_vec())
            }
        }
    }

    pub fn is_denied(&self, path: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.is_denied(path),
            Self::Tree(tree) => tree.is_denied(path),
        }
    }

    pub fn list(&self, path: &str) -> Vec<String> {
        match self {
            Self::Folder(folder) => folder.list(path),
            Self::Tree(tree) => tree.list(path),
        }
    }

    pub fn list_error(&self, path: &str) -> Option<io::Error> {
        match self {
            Self::Folder(folder) => folder.list_error(path),
            Self::Tree(_) => None,
        }
    }

    pub fn shape(&self, path: &str) -> Option<Shape> {
        match self {
            Self::Folder(folder) => folder.shape(path),
            Self::Tree(tree) => tree.shape(path),
        }
    }

    pub fn exists(&self, path: &str) -> bool {
        match self {
            Self::Folder(folder) => folder.exists(path),
            Self::Tree(tree) => tree.exists(path),
        }
    }

    pub fn access(&self, path: &str) -> Option<Access> {
        match self {
            Self::Folder(folder) => folder.access(path),
            Self::Tree(tree) => tree.access(path),
        }
    }

    pub fn stamp(&self, path: &str) -> Option<Stamp> {
        match self {
            Self::Folder(folder) => folder.stamp(path),
            Self::Tree(_) => None,
        }
    }

    pub fn inode(&self, path: &str) -> Option<u64> {
        match self {
            Self::Folder(folder) => folder.inode(path),
            Self::Tree(_) => None,
        }
    }
}

//! The origin. It knows nothing of the caches.

use std::collections::HashMap;
use std::path::Path;

use serde::{Deserialize, Serialize};
use sqlx::sqlite::{SqliteConnectOptions, SqliteJournalMode, SqlitePoolOptions};
use sqlx::{QueryBuilder, Result, SqlitePool};

pub(crate) const CONNECTIONS: u32 = 8;

/// A thousand products in four categories, with ten of each in stock.
const SCHEMA: &str = "
    CREATE TABLE IF NOT EXISTS products (
        id INTEGER PRIMARY KEY,
        name TEXT NOT NULL,
        category TEXT NOT NULL,
        stock INTEGER NOT NULL CHECK (stock >= 0)
    );
    CREATE INDEX IF NOT EXISTS by_category ON products (category, id);
    WITH RECURSIVE ids (id) AS (SELECT 1 UNION ALL SELECT id + 1 FROM ids WHERE id < 1000)
    INSERT OR IGNORE INTO products
    SELECT id, 'Product ' || id,
        CASE id % 4 WHEN 0 THEN 'books' WHEN 1 THEN 'games' WHEN 2 THEN 'music' ELSE 'tools' END, 10
    FROM ids;
";

const PAGE_SIZE: i64 = 20;

/// Other instances get only what serde writes: a field under `#[serde(skip)]` or `skip_serializing`
/// reaches them as its default.
#[derive(Serialize, Deserialize)]
pub(crate) struct Product {
    id: i64,
    pub(crate) name: String,
    category: String,
}

#[derive(Deserialize)]
pub(crate) struct Edit {
    name: String,
    pub(crate) category: String,
}

/// One page of a category. Any serde type can be a cache key.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct Page {
    pub(crate) category: String,
    pub(crate) number: u32,
}

#[derive(Clone)]
pub(crate) struct Db(SqlitePool);

impl Db {
    pub(crate) async fn open(file: &Path) -> Result<Self> {
        let options = SqliteConnectOptions::new()
            .filename(file)
            .create_if_missing(true)
            .journal_mode(SqliteJournalMode::Wal);
        let pool =
            SqlitePoolOptions::new().max_connections(CONNECTIONS).connect_with(options).await?;
        sqlx::raw_sql(SCHEMA).execute(&pool).await?;
        Ok(Self(pool))
    }

    pub(crate) async fn close(&self) {
        self.0.close().await;
    }

    pub(crate) async fn products(&self, ids: &[i64]) -> Result<HashMap<i64, Product>> {
        let mut query = QueryBuilder::new("SELECT id, name, category FROM products WHERE id IN");
        query.push_tuples(ids, |mut row, id| {
            row.push_bind(id);
        });
        let rows: Vec<(i64, String, String)> = query.build_query_as().fetch_all(&self.0).await?;
        let products = rows.into_iter().map(|(id, name, category)| Product { id, name, category });
        Ok(products.map(|product| (product.id, product)).collect())
    }

    /// The ids on a page, which may be none.
    pub(crate) async fn page(&self, page: &Page) -> Result<Vec<i64>> {
        sqlx::query_scalar(
            "SELECT id FROM products WHERE category = ? ORDER BY id LIMIT ? OFFSET ?",
        )
        .bind(&page.category)
        .bind(PAGE_SIZE)
        .bind(PAGE_SIZE * (i64::from(page.number) - 1))
        .fetch_all(&self.0)
        .await
    }

    pub(crate) async fn stock(&self, id: i64) -> Result<Option<u32>> {
        let query = sqlx::query_scalar("SELECT stock FROM products WHERE id = ?");
        query.bind(id).fetch_optional(&self.0).await
    }

    /// Creates or changes a product, and returns the category that it had.
    pub(crate) async fn put(&self, id: i64, edit: &Edit) -> Result<Option<String>> {
        let mut transaction = self.0.begin_with("BEGIN IMMEDIATE").await?;
        let before = sqlx::query_scalar("SELECT category FROM products WHERE id = ?")
            .bind(id)
            .fetch_optional(&mut *transaction)
            .await?;
        sqlx::query(
            "INSERT INTO products VALUES (?1, ?2, ?3, 0)
             ON CONFLICT (id) DO UPDATE SET name = ?2, category = ?3",
        )
        .bind(id)
        .bind(&edit.name)
        .bind(&edit.category)
        .execute(&mut *transaction)
        .await?;
        transaction.commit().await?;
        Ok(before)
    }

    /// Takes one from stock, and says whether there was one.
    pub(crate) async fn sell(&self, id: i64) -> Result<bool> {
        let query = sqlx::query("UPDATE products SET stock = stock - 1 WHERE id = ? AND stock > 0");
        Ok(query.bind(id).execute(&self.0).await?.rows_affected() == 1)
    }
}

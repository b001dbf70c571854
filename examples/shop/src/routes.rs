//! The HTTP handlers.

use std::collections::BTreeMap;

use axum::extract::{Path, State};
use axum::http::StatusCode;
use axum::http::header::AGE;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use herdless::{Cached, ErrorKind, HotKey, Stats};
use metrics_exporter_prometheus::PrometheusHandle;
use serde::Serialize;
use tokio_util::task::TaskTracker;

use crate::caches::{Caches, MAX_CATEGORY_LENGTH};
use crate::db::{Db, Edit, Page};

/// Every field is a handle, so a clone for each request is cheap.
#[derive(Clone)]
pub(crate) struct Shop {
    pub(crate) db: Db,
    pub(crate) caches: Caches,
    pub(crate) metrics: PrometheusHandle,
    /// A handler is dropped when its client hangs up, which could fall between a commit and its
    /// invalidation. So each such pair runs in a task of its own.
    pub(crate) writes: TaskTracker,
}

pub(crate) fn router(shop: Shop) -> Router {
    Router::new()
        .route("/products/{id}", get(product).put(put_product))
        .route("/products/{id}/stock", get(stock))
        .route("/products/{id}/orders", post(order))
        .route("/categories/{category}/{number}", get(listing))
        .route("/hot-keys", get(hot_keys))
        .route("/stats", get(stats))
        .route("/metrics", get(metrics))
        .with_state(shop)
}

const NOT_FOUND: Failure = Failure(StatusCode::NOT_FOUND);
const STALE: &str = "x-stale";

async fn product(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<Response, Failure> {
    Ok(labelled(shop.caches.products.get(&id).await?.ok_or(NOT_FOUND)?))
}

async fn stock(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<Response, Failure> {
    Ok(labelled(shop.caches.stock.get(&id).await?.ok_or(NOT_FOUND)?))
}

/// It is stale if its list of ids, or any product on it, was.
async fn listing(State(shop): State<Shop>, Path(page): Path<Page>) -> Result<Response, Failure> {
    Ok(labelled(shop.caches.listings.get(&page).await?.ok_or(NOT_FOUND)?))
}

fn labelled(value: Cached<impl Serialize>) -> Response {
    let age = [(AGE, value.age().as_secs().to_string())];
    (age, [(STALE, value.is_stale().to_string())], Json(value)).into_response()
}

async fn put_product(
    State(shop): State<Shop>,
    Path(id): Path<i64>,
    Json(edit): Json<Edit>,
) -> Result<StatusCode, Failure> {
    if id <= 0 || edit.category.len() > MAX_CATEGORY_LENGTH {
        return Err(Failure(StatusCode::UNPROCESSABLE_ENTITY));
    }
    let Shop { db, caches, writes, .. } = shop;
    let write = writes.spawn(async move {
        let old_category = db.put(id, &edit).await?;
        // This also ends the product's stock count and every listing that shows it.
        let mut sent = vec![caches.products.invalidate(&id).await];
        // Which ids are on a page comes from a query, which no cache can see into.
        if old_category.as_ref() != Some(&edit.category) {
            for category in old_category.iter().chain([&edit.category]) {
                sent.push(caches.pages.invalidate_tag(category).await);
            }
        }
        // Checked last, so that one failure does not skip the other invalidations.
        sent.into_iter().try_for_each(|delivery| delivery.map(drop))?;
        Ok(if old_category.is_some() { StatusCode::NO_CONTENT } else { StatusCode::CREATED })
    });
    write.await?
}

/// The database decides a sale. Even a strict cache is only for showing the count.
async fn order(State(shop): State<Shop>, Path(id): Path<i64>) -> Result<StatusCode, Failure> {
    let Shop { db, caches, writes, .. } = shop;
    caches.products.get(&id).await?.ok_or(NOT_FOUND)?;
    let write = writes.spawn(async move {
        if !db.sell(id).await? {
            return Err(Failure(StatusCode::CONFLICT));
        }
        caches.stock.invalidate(&id).await?;
        Ok(StatusCode::CREATED)
    });
    write.await?
}

async fn hot_keys(State(shop): State<Shop>) -> Json<Vec<HotKey<i64>>> {
    Json(shop.caches.products.hot_keys(10))
}

async fn stats(State(shop): State<Shop>) -> Json<BTreeMap<&'static str, Stats>> {
    let Caches { products, pages, stock, listings } = shop.caches;
    Json(BTreeMap::from([
        ("products", products.stats()),
        ("pages", pages.stats()),
        ("stock", stock.stats()),
        ("listings", listings.stats()),
    ]))
}

async fn metrics(State(shop): State<Shop>) -> String {
    shop.metrics.render()
}

struct Failure(StatusCode);

impl Failure {
    fn internal(error: impl std::error::Error) -> Self {
        tracing::error!(%error, "a request failed");
        Self(StatusCode::INTERNAL_SERVER_ERROR)
    }
}

impl From<herdless::Error> for Failure {
    fn from(error: herdless::Error) -> Self {
        // A loader that reads another cache fails with that cache's error.
        if let Some(inner) = error.loader_error::<herdless::Error>() {
            return inner.clone().into();
        }
        match error.kind() {
            ErrorKind::Overloaded | ErrorKind::Timeout => Self(StatusCode::SERVICE_UNAVAILABLE),
            _ => Self::internal(error),
        }
    }
}

impl From<sqlx::Error> for Failure {
    fn from(error: sqlx::Error) -> Self {
        Self::internal(error)
    }
}

impl From<tokio::task::JoinError> for Failure {
    fn from(error: tokio::task::JoinError) -> Self {
        Self::internal(error)
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        (self.0, self.0.to_string()).into_response()
    }
}
